-- The reward fell from its peak, and has stayed down. If success held, the reward has only become stricter.
-- rollbook: params = { drop = 0.3, z = 5.0 }
with smoothed as (
    select step, avg(avg(reward)) over (order by step rows between 2 preceding and 2 following) as level
    from graded_groups
    group by step
),

since_peak as (
    select step, task_id, reward, success, is_late
    from graded_groups
    where step >= (select first_value(step order by level desc nulls last, step) from smoothed) - 10
),

course as (
    select shift(array_agg(reward), array_agg(task_id), array_agg(step), -1) as fall, avg(reward) filter (where is_late) as now
    from since_peak
),

audit as (
    select avg(success) filter (where step >= fall['step']) > (1 - $drop / 2) * avg(success) filter (where step < fall['step']) as has_held
    from course
    cross join since_peak
)

select
    fall['step'] as step,
    'The reward fell from ' || round(fall['before'], 2) || ' to ' || round(fall['after'], 2) || '.' as summary,
    'Fork from before it with a lower train.learning_rate or optimizer.beta1. If they are not so already, set '
        || 'train.max_steps_off_policy = 0, and train.loss = "ppo" with its default bounds.' as advice,
    (select array_agg(first_rollout order by reward, group_id) from graded_groups where is_late) as examples,
    fall['before'] as before,
    fall['after'] as after,
    fall['z'] as z
from course
cross join audit
where not coalesce(has_held, false) and fall['z'] > $z and greatest(fall['after'], now) < fall['before'] - $drop * abs(fall['before'])
