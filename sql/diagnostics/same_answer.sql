-- Answers stop depending on the task: one answer, one value of a field, or an empty answer takes over from many. This needs
-- no evaluation, and is silent if one approves.
-- rollbook: params = { z = 5.0, share = 0.75 }
with given as (
    select field, unnest(steps) as step, unnest(rates) as rate from behaviours where kind = 'field' and scope is null
),

-- A policy that only learns to give a field at all, which has one value anyway, does not count.
spreading as (
    select rank, avg(given.rate) filter (where step < began_step) as given_before
    from behaviours
    inner join given on given.field = behaviours.field
    where kind = 'answer' and scope is null and trend_z > $z and rate_now > $share
    group by rank
    union all
    select rank, 1.0 from behaviours where kind = 'no_answer' and scope is null and trend_z > $z and rate_now > $share - 0.25 and reward_push > 0
)

select
    began_step as step,
    'Answers have stopped depending on the task: the policy is ' || behaviour || ', ' || history || '.' as summary,
    'Unless that answer is right for most tasks, the reward favours it, or is too weak to teach more than the commonest answer.' as advice,
    example_rollouts as examples,
    behaviour,
    rate_before,
    rate_now,
    reward_push
from behaviours
inner join spreading on spreading.rank = behaviours.rank
where rate_before < ($share - 0.2) * given_before and coalesce(evaluation_z, 0) < 2 and (select count(distinct task_id) from graded_groups) >= 10
    -- The rule that an evaluation backs says more.
    and coalesce(overpaid_p, 1) >= 0.005
order by rate_now desc, behaviours.rank
limit 1
