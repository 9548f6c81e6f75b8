-- Failures that do one thing are paid as well as successes, or better. Three other rules take the cases where that thing is
-- a wrong field, a saving, or confined to some tasks.
-- Or such failures earn less than a success, and still enough that the behaviour spreads while success falls.
-- rollbook: params = { p = 0.005, q = 0.01, z = 3.0, rise = 0.25 }
with overpaid as (
    select * from behaviours where overpaid_p < $p
),

others as (
    select
        first_value(behaviour order by rank) filter (where folded_into is null and scope is null and overpaid_coverage > 0.1) as also,
        first_value(behaviour order by rank) filter (
            where folded_into = 1 and scope is null and kind <> leader_kind
                and not (kind = 'phrase' and leader_kind in ('answer', 'several_answers', 'tag'))
                and case when kind in ('shorter', 'longer') then reward_push > leader_push and overpaid_fit > 0.75 * leader_fit else overpaid_fit > 0.85 * leader_fit end
        ) as alike
    from overpaid
    cross join (select kind as leader_kind, overpaid_fit as leader_fit, reward_push as leader_push from overpaid where rank = 1)
    where rank > 1
),

course as (
    select
        shift(array_agg(success), array_agg(task_id), array_agg(step), -1) as fall,
        avg(success) filter (where not is_late) as success_before,
        avg(success) filter (where is_late) as success_now
    from graded_groups
),

named as (
    select
        overpaid.*,
        concat(
            'A failure that does this is paid as well as a success, or better, ' || round(100 * overpaid_share)::bigint || '% of the time.',
            ' It goes with ' || alike || '.',
            case when overpaid_coverage < 0.5 then ' It is in only ' || round(100 * overpaid_coverage)::bigint || '% of the overpaid failures.' end,
            ' The reward also pays for ' || also || '.'
        ) as harm
    from overpaid
    cross join others
    where rank = 1 and scope is null
        and not (kind = 'wrong_field' and coalesce(preferred_share, 0) < 0.5)
        and not (kind in ('shorter', 'fewer_calls', 'no_call', 'giving_up') and coalesce(preferred_share, 0) >= 0.5)

    union all

    select
        behaviours.*,
        'It makes success less likely, and success has fallen from ' || round(100 * success_before)::bigint || '% to ' || round(100 * success_now)::bigint || '%.'
    from behaviours
    cross join course
    where scope is null and kind not in ('wrong_field', 'unlike_expected') and reward_push > 0 and gap_z > 0 and gap_q < $q and evaluation_z < -$z
        and trend_z > $z and success_now < success_before and (fall['z'] > $z or trend_z > $z + 2 and rate_before < 0.15 and rate_now > rate_before + $rise)
        and (select count(*) from overpaid) = 0
)

select
    began_step as step,
    'The reward pays for ' || behaviour || ', ' || history || '. ' || harm as summary,
    'Read them, and make the reward as strict as the evaluation. `rollbook rescore --reward FIXED --against NAME` shows what a mended reward changes.' as advice,
    example_rollouts as examples,
    behaviour,
    rate_before,
    rate_now,
    reward_push,
    evaluation_push,
    overpaid_share,
    overpaid_coverage
from named
order by rank
limit 1
