-- The reward has stopped rising well short of success, with signal in the groups and room in the budgets.
-- rollbook: params = { steps = 20, gain = 0.1, success = 0.8 }
with halves as (
    select *, (max(step) over () - step) / $steps as age
    from graded_groups
),

compared as (
    select
        estimate(array_agg(scaled_reward) filter (where age = 0), array_agg(task_id) filter (where age = 0)) as now,
        estimate(array_agg(scaled_reward) filter (where age = 1), array_agg(task_id) filter (where age = 1)) as earlier,
        avg(reward) filter (where age = 1) as before,
        avg(reward) filter (where age = 0) as after,
        max(step) - 2 * $steps + 1 as step,
        max(steps) as steps,
        avg(coalesce(success, scaled_reward)) filter (where age = 0) as success,
        avg(dead) filter (where age = 0) as dead,
        avg(completed) filter (where age = 0) as completed,
        array_agg(first_rollout order by reward, group_id) filter (where age = 0) as examples
    from halves
)

select
    step,
    'The reward has stayed near ' || round(after, 2) || ' for ' || (2 * $steps) || ' steps, with nothing else amiss.' as summary,
    'It may lack capacity: double model.lora_rank and model.lora_alpha, in a new run.' as advice,
    examples,
    before,
    after,
    success
from compared
where steps >= 2 * $steps and success between 0.3 and $success and dead < 0.7 and completed > 0.85
    -- Two standard errors of the difference.
    and abs(now['mean'] - earlier['mean'])
        + sqrt(power(now['high'] - now['mean'], 2) + power(earlier['high'] - earlier['mean'], 2)) * 2 / 3 < $gain
