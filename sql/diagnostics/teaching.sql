-- What the reward pushes hardest. With an evaluation, only what is spreading although the evaluation does not ask for it.
-- rollbook: params = { q = 0.01, z = 4.0 }
with pushed as (
    select *, row_number() over (order by rank) as place
    from behaviours
    where folded_into is null and reward_push > 0 and reward_q < $q and coalesce(overpaid_p, 1) >= 0.005
        and (evaluation_push is null or gap_z > 0 and gap_q < $q and evaluation_z < 2 and trend_z > $z and rate_now > rate_before + 0.15)
)

select
    'note' as severity,
    min(began_step) as step,
    case when count(evaluation_push) > 0 then 'Beyond what the evaluation asks for, the' else 'The' end || ' reward is teaching '
        || string_agg(behaviour || coalesce(' ' || scope, '') || ', ' || history, '; and ' order by place) || '.' as summary,
    'The table `current_behaviours` has the rest.' as advice,
    first_value(example_rollouts order by place) as examples,
    array_agg(behaviour order by place) as behaviours
from pushed
where place <= 3
    -- A behaviour that is overpaid has its own finding, and most of these would be its symptoms.
    and (select count(*) from behaviours where overpaid_p < 0.005) = 0
having count(*) > 0
