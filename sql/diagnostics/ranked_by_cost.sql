-- In many groups all rollouts fail, and the shortest is paid most. Normalising makes that full pressure to give up early.
-- rollbook: params.share = 0.25
with ranked as (
    select
        group_id,
        (
            -- A cost is small beside what a success earns.
            max(success) = 0 and max(scaled_reward) - min(scaled_reward) < 0.9
            and (coalesce(corr(reward, sampled_tokens) < -0.9, false) or coalesce(corr(reward, turn_count) < -0.9, false))
        )::double as by_cost,
        first_value(rollout_id order by reward desc nulls last, rollout_id) as best
    from graded_rollouts
    where is_training and reward is not null
    group by group_id
),

late as (
    select
        estimate(array_agg(by_cost), array_agg(task_id)) as share,
        (select min(step) from graded_groups inner join ranked using (group_id) where by_cost = 1) as step,
        array_agg(best order by step desc, best) filter (where by_cost = 1) as examples
    from graded_groups
    inner join ranked on ranked.group_id = graded_groups.group_id
    where dead = 0 and size > 2 and is_late
)

select
    step,
    round(100 * share['mean'])::bigint || '% of the recent groups that teach anything are all failures, ranked by cost alone.' as summary,
    'Charge costs only to successes, or set advantage.method = "dr_grpo", which keeps a small cost small.' as advice,
    examples,
    share['mean'] as share
from late
where share['low'] > $share
