-- Failures that do one thing are paid as well as successes, or better. Three other rules take the cases where that thing is
-- a wrong field, a saving, or confined to some tasks.
-- rollbook: params.p = 0.005
with overpaid as (
    select * from behaviours where overpaid_p < $p and folded_into is null
),

second as (
    select first_value(behaviour || coalesce(' ' || scope, '') order by rank) as also from overpaid where rank > 1 and overpaid_coverage > 0.1
)

select
    began_step as step,
    'The reward pays for ' || behaviour || ', ' || history || '. A failure that does this is paid as well as a success, or better, '
        || round(100 * overpaid_share)::bigint || '% of the time.' || coalesce(' It also pays for ' || also || '.', '') as summary,
    'Read them, and make the reward as strict as the evaluation. `rollbook rescore --reward FIXED --against NAME` shows what a mended reward changes.' as advice,
    example_rollouts as examples,
    behaviour,
    rate_before,
    rate_now,
    reward_push,
    evaluation_push,
    overpaid_share,
    overpaid_coverage
from overpaid
cross join second
where rank = 1 and scope is null
    and not (kind = 'wrong_field' and coalesce(preferred_share, 0) < 0.5)
    and not (kind in ('shorter', 'fewer_calls', 'no_call', 'giving_up') and coalesce(preferred_share, 0) >= 0.5)
