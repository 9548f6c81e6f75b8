-- One row per draw, in order: tasks of the stages that are open. A harder one opens every $steps_per_stage steps.
-- The tasks' column $column holds a number, or one of $levels. Its values are cut into at most $stages stages.
-- rollbook: params = { column = "difficulty", levels = ["easy", "medium", "hard"], stages = 3, steps_per_stage = 10 }
with labelled as (
    select task_id, lower(trim(json_as_text(input, $column))) as label
    from tasks
),

levels as (
    select unnest($levels) as name, unnest(range(cardinality($levels)::bigint)) as position
),

ranked as (
    select task_id, dense_rank() over (order by level) - 1 as easier_levels
    from (
        select task_id, coalesce(position::double, try_cast(label as double)) as level
        from labelled
        left join levels on lower(levels.name) = label
    )
    where require(level is not null, 'the task `' || task_id || '` has no number or level in its column `' || $column || '`')
),

staged as (
    select task_id, easier_levels::bigint as easier_levels, max(easier_levels::bigint) over () + 1 as level_count
    from ranked
)

select task_id
from staged
where easier_levels * least($stages, level_count) / level_count <= ($step - 1) / $steps_per_stage
order by seeded_random($seed || '/tasks/' || $step || '/' || task_id)
limit $count
