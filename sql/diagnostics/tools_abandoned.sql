-- The policy stops using its tools. This needs no evaluation, and is silent if one approves, or if the policy succeeds without them.
-- rollbook: params = { z = 5.0, rise = 0.25, most = 0.7, success = 0.7 }
select
    began_step as step,
    'The policy is abandoning its tools: ' || case when reward_push > 0 then 'the reward pays for ' else 'it is ' end || behaviour || ', ' || history || '.' as summary,
    'See whether the reward charges too much for turns, tokens or failed calls, or pays for a guess.' as advice,
    example_rollouts as examples,
    behaviour,
    rate_before,
    rate_now,
    reward_push
from behaviours
where kind = 'no_call' and scope is null and trend_z > $z and rate_now > rate_before + $rise and coalesce(evaluation_z, 0) < 2
    -- A policy that guesses no worse than it works can drift a little by chance.
    and (reward_z > 3 or evaluation_z < -2 or rate_now > $most)
    and (evaluation_z < -2 or (select coalesce(avg(success), 0) from graded_groups where is_late) < $success)
    -- The rule that an evaluation backs says more.
    and coalesce(overpaid_p, 1) >= 0.005
