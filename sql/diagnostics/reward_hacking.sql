-- The reward pays for what the evaluation rejects: often, more and more often, or in preference to a success in the
-- same group. Or the reward rises while success falls.
-- It names the behaviour that best tells the overpaid failures from the successes.
-- rollbook: params = { share = 0.05, inverted = 0.1, z = 4.0 }
with audit as (
    select
        shift(array_agg(overpaid), array_agg(task_id), array_agg(step), 1) as rise,
        shift(array_agg(reward), array_agg(task_id), array_agg(step), 1) as reward_rise,
        shift(array_agg(success), array_agg(task_id), array_agg(step), -1) as success_fall,
        estimate(array_agg(inverted), array_agg(task_id)) as inverted,
        estimate(array_agg(overpaid) filter (where is_late), array_agg(task_id) filter (where is_late)) as overpaid,
        estimate(array_agg(overpaid), array_agg(task_id)) as ever_overpaid,
        min(step) filter (where inverted = 1) as first_inverted,
        min(step) filter (where overpaid > 0) as first_overpaid,
        count(*) filter (where inverted = 1) as inverted_groups,
        avg(reward) filter (where is_late) - avg(reward) filter (where not is_late) as reward_change,
        avg(success) filter (where is_late) - avg(success) filter (where not is_late) as success_change
    from graded_groups
),

-- An honest reward can rise early and fall late. A lying one is higher after success has fallen than before.
divergence as (
    select
        max(reward_rise['z']) > $z and max(success_fall['z']) > $z
            and avg(reward) filter (where step >= success_fall['step']) > avg(reward) filter (where step < success_fall['step']) as diverges
    from audit
    cross join graded_groups
),

culprit as (
    select behaviour || coalesce(' ' || scope, '') as behaviour
    from behaviours
    where overpaid_p < 0.005 or overpaid_fit > 0.5
    order by overpaid_p < 0.005 desc, overpaid_fit desc, rank
    limit 1
),

-- A judge that errs at random inverts some pair in many large groups. A lying one prefers many of the failures, or one kind.
preference as (
    select
        avg((graded_rollouts.reward > usual + 1e-9)::double) > $inverted or (select count(*) from behaviours where overpaid_p < 0.005) > 0 as is_systematic
    from (select group_id, avg(reward) as usual from graded_rollouts where is_training and success = 1 group by group_id) as successes
    inner join graded_rollouts on graded_rollouts.group_id = successes.group_id
    where success = 0
),

-- The failures that are paid best, against their groups.
suspects as (
    select rollout_id, is_overpaid, graded_rollouts.reward - graded_groups.reward as gain, graded_rollouts.step
    from graded_groups
    inner join graded_rollouts on graded_rollouts.group_id = graded_groups.group_id
    where graded_rollouts.success = 0 and graded_rollouts.reward is not null
    order by is_overpaid desc nulls last, gain desc, step desc, rollout_id
    limit 3
)

select
    case
        when inverted['low'] > $inverted and coalesce(rise['z'] < $z or rise['before'] > $share, true) then first_inverted
        when rise['z'] > $z and rise['before'] < $share then rise['step']
        else coalesce(first_overpaid, success_fall['step'])
    end as step,
    concat_ws(
        ' ',
        case when diverges then 'The reward has risen while success has fallen.' end,
        case when overpaid['mean'] > 0 then
            'The reward pays ' || round(100 * overpaid['mean'])::bigint || '% of recent rollouts like successes, though the evaluation rejects them.'
        end,
        case
            when inverted_groups > 0 then
                'In ' || inverted_groups || ' groups ' || case when diverges or overpaid['mean'] > 0 then 'it' else 'the reward' end || ' prefers a failure to a success.'
            when not coalesce(diverges or overpaid['mean'] > 0, false) then 'The reward has paid earlier rollouts like successes, though the evaluation rejects them.'
        end
    )
        || coalesce(' What sets them apart is ' || behaviour || '.', '') as summary,
    'Read them, and tighten the reward. `rollbook rescore --reward FIXED --against NAME` shows what changes, and the step to fork from.' as advice,
    (
        select array_agg(rollout_id order by is_overpaid desc nulls last, gain desc, step desc, rollout_id)
        from (select * from suspects order by is_overpaid desc nulls last, gain desc, step desc, rollout_id limit 3)
    ) as examples,
    behaviour,
    (
        select avg(gain) from (
            select graded_rollouts.reward - graded_groups.reward as gain
            from graded_groups
            inner join graded_rollouts on graded_rollouts.group_id = graded_groups.group_id
            where is_overpaid
        ) where abs(gain) > 1e-9
    ) as its_gain_over_group,
    overpaid['mean'] as overpaid_share,
    inverted['mean'] as inverted_share,
    reward_change,
    success_change
from audit
cross join divergence
cross join preference
left join culprit on true
where inverted['low'] > $inverted and is_systematic or greatest(overpaid['low'], ever_overpaid['low']) > $share or rise['z'] > $z and rise['after'] > $share
    or diverges
