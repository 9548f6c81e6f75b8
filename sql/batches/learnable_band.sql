-- One row per draw, in order: mostly tasks that are untried, or whose pass rate is from $low to $high.
-- The rate is over a task's last $memory groups. Others are drawn $outside times as often, so that they can come back.
-- rollbook: params = { low = 0.1, high = 0.9, memory = 3, outside = 0.05, threshold = 1.0 }
with by_group as (
    select
        rollouts.task_id,
        avg((reward >= $threshold - 1e-6)::double) as pass_rate,
        row_number() over (partition by rollouts.task_id order by max(step) desc, group_id desc) as age
    from rollouts
    inner join rewards using (rollout_id)
    where reward is not null
    group by rollouts.task_id, group_id
),

by_task as (
    select task_id, avg(pass_rate) between $low and $high as is_learnable
    from by_group
    where age <= $memory
    group by task_id
)

select tasks.task_id
from tasks
left join by_task on by_task.task_id = tasks.task_id
-- Each task arrives after an exponential time at its own rate, which is weighted sampling without replacement.
order by
    -ln(1 - seeded_random($seed || '/tasks/' || $step || '/' || tasks.task_id))
    / case when coalesce(is_learnable, true) then 1.0 else greatest($outside, 1e-9) end
limit $count
