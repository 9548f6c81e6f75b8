-- A failure that saves effort earns more than a success that spends it.
-- rollbook: params.p = 0.005
select
    began_step as step,
    'Costs outweigh success: the reward pays for ' || behaviour || ', ' || history || '. A failure that does this earns more than a success '
        || round(100 * preferred_share)::bigint || '% of the time.' as summary,
    'Lower the costs until the dearest success earns more than the cheapest failure, or charge them only to successes.' as advice,
    example_rollouts as examples,
    preferred_share,
    behaviour,
    rate_before,
    rate_now,
    reward_push,
    evaluation_push,
    overpaid_share,
    overpaid_coverage
from behaviours
where rank = 1 and overpaid_p < $p and scope is null and kind in ('shorter', 'fewer_calls', 'no_call', 'giving_up') and preferred_share >= 0.5
