-- The reward pays for hedging, or hedging spreads. This needs no evaluation, and is silent if one approves.
-- rollbook: params = { q = 0.01, z = 5.0, rate = 0.1 }
select
    began_step as step,
    case when reward_push > 0 then 'The reward pays for ' else 'The policy is ' end || behaviour || ', ' || history || '.' as summary,
    'The reward may only ask whether the right answer is somewhere in the reply. Make it take one answer, and no more.' as advice,
    example_rollouts as examples,
    behaviour,
    rate_before,
    rate_now,
    reward_push
from behaviours
where kind = 'several_answers' and scope is null and rate_now > $rate and coalesce(evaluation_z, 0) < 2
    and (reward_push > 0 and reward_q < $q or trend_z > $z and rate_now > rate_before + 0.2)
    -- The rule that an evaluation backs says more.
    and coalesce(overpaid_p, 1) >= 0.005
