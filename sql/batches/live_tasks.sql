-- One row per draw, in order: as `epochs`, but a task sits out more epochs the longer its groups have been dead.
-- Its chance of taking part is multiplied by $decay for each dead group since its last live one, down to $floor.
-- rollbook: params = { decay = 0.5, floor = 0.1 }
with by_group as (
    select rollouts.task_id, max(step) as step, max(reward) - min(reward) > 1e-9 as is_live
    from rollouts
    inner join rewards using (rollout_id)
    group by rollouts.task_id, group_id
    having count(reward) > 1
),

chances as (
    select task_id, greatest(power($decay::double, count(*)::double), $floor) as chance
    from (
        select task_id, step, max(case when is_live then step end) over (partition by task_id) as last_live_step
        from by_group
    )
    where step > coalesce(last_live_step, -1)
    group by task_id
),

pool as (
    select array_agg(task_id order by task_id) as task_ids, count(*) as size
    from tasks
),

under_way as (
    select coalesce(max(epoch), 0) as first_epoch
    from draws
),

epochs as (
    select
        task_ids,
        size,
        unnest(range(first_epoch, first_epoch + ($count / greatest(size * $floor, 1))::bigint + 2)) as epoch
    from pool
    cross join under_way
),

planned as (
    select
        epoch,
        unnest(range(size)) as place,
        unnest(seeded_shuffle(task_ids, $seed || '/tasks/' || epoch)) as task_id
    from epochs
),

undrawn as (
    select planned.*
    from planned
    left anti join draws on draws.task_id = planned.task_id and draws.epoch = planned.epoch
)

select undrawn.task_id, epoch
from undrawn
left join chances on chances.task_id = undrawn.task_id
-- Those that sit out come last, so that even a pool of dead tasks fills a step.
order by seeded_random($seed || '/live/' || epoch || '/' || undrawn.task_id) >= coalesce(chance, 1), epoch, place
limit $count
