-- One row per held-out split and version of the evaluation: the success of $b less that of $a, on the tasks
-- that both attempted. Each is a policy's version, or the name of an imported run. Tasks are matched by prompt.
with by_task as (
    select
        coalesce(rollouts.policy_version, rollouts.run_id) as side,
        tasks.content_hash,
        max(case when rollouts.source = 'sampled' then rollouts.split end) as split,
        rewards.reward_name || '@' || rewards.reward_version as evaluation,
        avg((reward >= 1 - 1e-6)::double) as success
    from rollouts
    inner join tasks on tasks.run_id = rollouts.run_id and tasks.task_id = rollouts.task_id
    inner join rewards on rewards.rollout_id = rollouts.rollout_id
    where coalesce(rollouts.policy_version, rollouts.run_id) in ($a, $b)
        and (rollouts.source = 'imported' or rollouts.source = 'sampled' and rollouts.split <> 'train')
        and kind = 'evaluation' and reward is not null
    group by 1, 2, 4
),

totals as (
    select
        coalesce(a.split, b.split) as split,
        a.evaluation,
        count(*) as tasks,
        avg(a.success) as success_a,
        avg(b.success) as success_b,
        count(*) filter (where a.success > b.success) as a_better,
        count(*) filter (where b.success > a.success) as b_better,
        -- Agresti and Min's two made-up tasks keep the interval honest where few tasks differ.
        sum(b.success - a.success) / (count(*) + 2) as centre,
        (sum(power(b.success - a.success, 2)) + 1) / (count(*) + 2) as mean_square
    from by_task as a
    inner join by_task as b on a.content_hash = b.content_hash and a.evaluation = b.evaluation
    where a.side = $a and b.side = $b and coalesce(a.split = b.split, true)
    group by 1, 2
)

select
    $a as a,
    $b as b,
    split,
    evaluation,
    tasks,
    success_a,
    success_b,
    success_b - success_a as difference,
    greatest(centre - 1.959964 * sqrt((mean_square - centre * centre) / (tasks + 2)), -1) as low,
    least(centre + 1.959964 * sqrt((mean_square - centre * centre) / (tasks + 2)), 1) as high,
    a_better,
    b_better
from totals
order by split desc, evaluation
