-- The policy's entropy has fallen, and a group's rollouts have become alike, before it has learned the task.
-- rollbook: params = { entropy = 0.5, alike = 0.6, success = 0.8 }
with entropy as (
    select first_value(level order by step) as at_first, last_value(level order by step) as now
    from (
        select step, avg(value) over (order by step rows between 2 preceding and 2 following) as level
        from metrics
        where phase = 'rl' and name = 'training/entropy'
    )
),

whole as (
    select
        shift(array_agg(alike), array_agg(task_id), array_agg(step), 1) as rise,
        estimate(array_agg(alike) filter (where is_late), array_agg(task_id) filter (where is_late)) as alike,
        avg(coalesce(success, scaled_reward)) filter (where is_late) as success,
        array_agg(first_rollout order by step desc, group_id) filter (where alike = 1) as examples
    from graded_groups
)

select
    rise['step'] as step,
    'In ' || round(100 * alike['mean'])::bigint || '% of recent groups all rollouts are alike, at a success of '
        || round(100 * success)::bigint || '%.' as summary,
    'Raise rollout.temperature or rollout.group_size, or lower train.learning_rate.' as advice,
    examples,
    alike['mean'] as alike,
    at_first as entropy_at_first,
    now as entropy_now
from whole
cross join entropy
where rise['z'] > 4 and alike['low'] > $alike and success < $success and coalesce(now < $entropy * at_first, true)
