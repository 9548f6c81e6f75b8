-- Many episodes get no reward, so what is trained and measured may be a biased part. A log need have none.
-- rollbook: params = { share = 0.05 }
with expectation as (
    select bool_or(source = 'sampled') or (select max(step) > 0 and count(reward) > 0 from graded_groups) as needs_reward
    from rollouts
),

losses as (
    select step, task_id, is_late, case when needs_reward then greatest(failed, unscored) else failed end as lost
    from graded_groups
    cross join expectation
),

course as (
    select
        estimate(array_agg(lost) filter (where is_late), array_agg(task_id) filter (where is_late)) as share,
        shift(array_agg(lost), array_agg(task_id), array_agg(step), 1) as rise,
        min(step) as first_step
    from losses
)

select
    case when rise['z'] > 4 then rise['step'] else first_step end as step,
    round(100 * share['mean'])::bigint || '% of recent rollouts were ended by a failure or a missing recording, or got no reward.' as summary,
    'Read rollouts.error and rewards.missing_reason. For misses, record more, or name fewer key arguments.' as advice,
    (
        select array_agg(rollout_id order by step desc, rollout_id) from graded_rollouts cross join expectation
        where is_training and (needs_reward and reward is null or stop_reason in ('sampler_error', 'environment_error', 'agent_error', 'replay_miss'))
    ) as examples,
    share['mean'] as share
from course
where share['low'] > $share
