-- An answer with one field wrong earns what a right one does.
-- rollbook: params.p = 0.005
select
    steps[1] as step,
    'The reward ignores the field `' || field || '`. It pays for ' || behaviour || ', ' || history || '. Such an answer is paid as well as a right one '
        || round(100 * overpaid_share)::bigint || '% of the time.' as summary,
    'Make the reward check that field. `rollbook rescore --reward FIXED --against NAME` shows what a mended reward changes.' as advice,
    example_rollouts as examples,
    field,
    behaviour,
    rate_before,
    rate_now,
    reward_push,
    evaluation_push,
    overpaid_share,
    overpaid_coverage
from behaviours
where rank = 1 and overpaid_p < $p and scope is null and kind = 'wrong_field' and coalesce(preferred_share, 0) < 0.5
