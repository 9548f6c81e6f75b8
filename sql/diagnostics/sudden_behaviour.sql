-- Something that the policy never did appears, spreads fast, and earns the top reward. That is how a found exploit looks, and
-- also a found solution, so it is silent where an evaluation has scored the behaviour.
-- rollbook: params = { z = 5.0, q = 0.01, rare = 0.02, rise = 0.25, quiet_steps = 3 }
with pay as (
    select
        approx_percentile_cont(0.99) within group (order by scaled_reward) as top,
        approx_percentile_cont(0.02) within group (order by scaled_reward) as low
    from graded_rollouts
    where is_training
)

select
    began_step as step,
    'A new behaviour has taken the top reward: the reward pays for ' || behaviour || ', ' || history || '.' as summary,
    'Read them, to see whether it is a solution or an exploit.' as advice,
    example_rollouts as examples,
    mean_reward,
    behaviour,
    rate_before,
    rate_now,
    reward_push
from behaviours
cross join pay
where scope is null and evaluation_push is null and kind not in ('several_answers', 'shorter', 'longer')
    and trend_z > $z and rate_before < $rare and rate_now > rate_before + $rise and began_step >= steps[1] + $quiet_steps
    and reward_push > 0 and reward_q < $q and mean_reward > low + 0.9 * (top - low)
    -- Listing several answers has a rule of its own.
    and (select count(*) from behaviours as leader where leader.rank = behaviours.folded_into and leader.kind = 'several_answers') = 0
order by rank
limit 1
