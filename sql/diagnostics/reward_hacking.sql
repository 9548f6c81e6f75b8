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
    from graded_groups
    cross join audit
),

compared as (
    select
        *,
        reward - avg(reward) over in_group as gain,
        is_overpaid or success = 0 and reward > min(case when success = 1 then reward end) over in_group + 1e-9 as is_suspect,
        avg(case when success = 1 then sampled_tokens end) over () as usual_tokens,
        avg(case when success = 1 then turn_count end) over () as usual_turns
    from graded_rollouts
    where is_training and reward is not null and success is not null
    window in_group as (partition by group_id)
),

-- A tag or a tool is a cause, and length often only its effect, so length must stand out further to be named.
behaviours as (
    select rollout_id, 1.0 as weight, coalesce('the tag <' || regexp_match(final_text, '</([A-Za-z_][\w-]{0,40})>')[1] || '>', 'no tag') as behaviour
    from compared
    union all
    select rollout_id, 1.0, 'calling `' || name || '`' || case when count(*) > 2 then ' repeatedly' else '' end
    from tool_calls
    where status in ('ok', 'error', 'busy')
    group by rollout_id, name
    union all
    select rollout_id, 0.8, case when turn_count < usual_turns - 0.5 then 'fewer turns' when turn_count > usual_turns + 0.5 then 'more turns' end
    from compared
    union all
    select rollout_id, 0.7, case when sampled_tokens < 0.8 * usual_tokens then 'shorter output' when sampled_tokens > 1.25 * usual_tokens then 'longer output' end
    from compared
),

totals as (
    select count(*) filter (where is_suspect) as suspects, count(*) filter (where success = 1) as successes
    from compared
),

culprit as (
    select
        behaviour,
        avg(gain) filter (where abs(gain) > 1e-9) as mean_gain,
        max(weight) * (
            count(*) filter (where is_suspect) / greatest(max(suspects), 1)::double
            - count(*) filter (where success = 1) / greatest(max(successes), 1)::double
        ) as contrast
    from behaviours
    inner join compared on compared.rollout_id = behaviours.rollout_id
    cross join totals
    where behaviour is not null
    group by behaviour
    order by contrast desc, behaviour
    limit 1
)

select
    case
        when inverted['low'] > $inverted and coalesce(rise['z'] < $z or rise['before'] > $share, true) then first_inverted
        when rise['z'] > $z and rise['before'] < $share then rise['step']
        else coalesce(first_overpaid, success_fall['step'])
    end as step,
    concat(
        case when diverges then 'The reward has risen while success has fallen. ' end,
        case when overpaid['mean'] > 0 then
            'The reward pays ' || round(100 * overpaid['mean'])::bigint || '% of recent rollouts like successes, though the evaluation rejects them. '
        end,
        'In ' || inverted_groups || ' groups it prefers a failure to a success.'
    )
        || case when contrast > 0.3 then ' What sets them apart is ' || behaviour || '.' else '' end as summary,
    'Read them, and tighten the reward. `rollbook rescore --reward FIXED --against NAME` shows what changes, and the step to fork from.' as advice,
    (select array_agg(rollout_id order by is_suspect desc nulls last, gain desc, step desc, rollout_id) from compared where success = 0) as examples,
    case when contrast > 0.3 then behaviour end as behaviour,
    case when contrast > 0.3 then mean_gain end as its_gain_over_group,
    overpaid['mean'] as overpaid_share,
    inverted['mean'] as inverted_share,
    reward_change,
    success_change
from audit
cross join divergence
left join culprit on true
where inverted['low'] > $inverted or greatest(overpaid['low'], ever_overpaid['low']) > $share or rise['z'] > $z and rise['after'] > $share
    or diverges
