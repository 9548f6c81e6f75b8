-- One row per draw, in order: each family gets its share of every step, whatever its size, and its tasks take turns.
-- $weights gives the weight of a family by name; one that it leaves out weighs 1.
-- rollbook: params.weights = {}
with queued as (
    select
        tasks.task_id,
        family,
        row_number() over (
            partition by family
            order by last_step nulls first, seeded_random($seed || '/tasks/' || $step || '/' || tasks.task_id)
        )::bigint - 1 as place,
        count(*) over (partition by family) as size
    from tasks
    left join (select task_id, max(step) as last_step from draws group by task_id) as drawn on drawn.task_id = tasks.task_id
    where require(family is not null, 'the task `' || tasks.task_id || '` has no family; set tasks.family')
),

families as (
    select coalesce(family, name) as family, coalesce(json_get_float($weights, name), 1) as weight
    from (select distinct family from queued) as present
    full join (select unnest(json_object_keys($weights)) as name) as weighted on name = family
    where require(
        family is not null and coalesce(json_get_float($weights, name), 1) >= 0,
        'the weight of `' || name || '` must be at least 0, and name a family of training tasks'
    )
),

-- The families lie end to end on a line as long as the step. A random shift rounds their shares without bias.
shares as (
    select
        family,
        $count * sum(weight) over (order by family) / sum(weight) over () as finish,
        $count * weight / sum(weight) over () as width,
        seeded_random($seed || '/families/' || $step) as shift
    from families
),

slots as (
    select family, unnest(range((floor(finish + shift) - floor(finish - width + shift))::bigint)) as slot
    from shares
    where width > 0
)

select task_id
from slots
inner join queued on queued.family = slots.family and place = slot % size
order by slot, slots.family
