-- Too many rollouts run out of tokens, and so lose whatever they would have earned.
-- rollbook: params = { share = 0.05 }
with late as (
    select
        estimate(array_agg(truncated), array_agg(task_id)) as share
    from graded_groups
    where is_late
),

cut_off as (
    select rollout_id, step
    from graded_rollouts
    where is_training and stop_reason in ('turn_token_limit', 'episode_token_limit', 'context_limit')
    order by step desc, rollout_id
    limit 3
),

course as (
    select shift(array_agg(truncated), array_agg(task_id), array_agg(step), 1) as rise, min(step) as first_step
    from graded_groups
)

select
    case when rise['z'] > 4 then rise['step'] else first_step end as step,
    round(100 * share['mean'])::bigint || '% of recent rollouts ran out of tokens.' as summary,
    'Raise rollout.max_tokens_per_turn or rollout.max_tokens_per_episode, as their stop reason says.' as advice,
    (select array_agg(rollout_id order by step desc, rollout_id) from cut_off) as examples,
    share['mean'] as share
from late
cross join course
where share['low'] > $share
