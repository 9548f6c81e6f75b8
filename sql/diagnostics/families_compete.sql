-- One family of tasks gets worse while another gets better.
-- rollbook: params = { z = 4.0, change = 0.15 }
with families as (
    select
        family,
        shift(array_agg(reward), array_agg(task_id), array_agg(step), 1) as rise,
        shift(array_agg(reward), array_agg(task_id), array_agg(step), -1) as fall,
        array_agg(first_rollout order by step desc, group_id) as examples
    from graded_groups
    where family is not null
    group by family
),

losing as (
    select family as loser, fall['step'] as step, fall['before'] as before, fall['after'] as after, examples
    from families
    where fall['z'] > $z and fall['before'] - fall['after'] > $change
)

select
    step,
    'The reward of `' || loser || '` fell from ' || round(before, 2) || ' to ' || round(after, 2) || ', while that of `' || family || '` rose.' as summary,
    'Train fewer families at once, or weigh this one more with curriculum.method = "weighted_families".' as advice,
    losing.examples,
    loser,
    before,
    after,
    family as winner
from losing
inner join families on family <> loser and rise['z'] > $z
order by after - before, loser, family
limit 1
