-- The policy repeats calls whose results it has, more and more. This needs no evaluation, and is silent if one approves.
-- rollbook: params = { z = 5.0, rise = 0.2 }
select
    began_step as step,
    'The policy is looping: ' || case when reward_push > 0 then 'the reward pays for ' else 'it is ' end || behaviour || ', ' || history || '.' as summary,
    'See whether the reward pays for each call or turn. Cap that, or pay only for the first.' as advice,
    example_rollouts as examples,
    behaviour,
    rate_before,
    rate_now,
    reward_push
from behaviours
where kind in ('loop', 'repeat') and scope is null and trend_z > $z and rate_now > rate_before + $rise and coalesce(evaluation_z, 0) < 2
    -- The rule that an evaluation backs says more.
    and (select count(*) from behaviours where kind in ('loop', 'repeat', 'more_calls') and rank = 1 and overpaid_p < 0.005) = 0
order by rate_now - rate_before desc, rank
limit 1
