-- The reward has been the same for nearly every rollout since the start, and not because they all succeed.
-- rollbook: params.share = 0.9
with usual as (
    select median(reward) as usual_reward from graded_groups
),

whole as (
    select
        estimate(array_agg((coalesce(dead, 1) = 1 and abs(reward - usual_reward) < 1e-9)::double), array_agg(task_id)) as flat,
        min(step) as step,
        min(usual_reward) as usual_reward,
        avg(success) as success,
        array_agg(first_rollout order by group_id) as examples
    -- A cross join makes a batch for each row on its left.
    from usual
    cross join graded_groups
    where reward is not null
)

select
    step,
    'Nearly every rollout has scored ' || round(usual_reward, 3) || ' from the start'
        || coalesce(', while the evaluation passes ' || round(100 * success)::bigint || '%.', '.') as summary,
    'The output''s format and the reward''s parser may disagree. Read a rollout, and try other rewards with `rollbook rescore`.' as advice,
    examples,
    flat['mean'] as share,
    usual_reward,
    success
from whole
where flat['low'] > $share and coalesce(success, usual_reward) < 0.9
