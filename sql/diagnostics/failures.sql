-- Many episodes get no reward, so what is trained and measured may be a biased part. A log need have none.
-- rollbook: params = { share = 0.05 }
with losses as (
    select
        step,
        task_id,
        is_late,
        case
            when (select count(*) from rollouts where source = 'sampled') > 0 or step > 0 and (select count(reward) from graded_groups) > 0
                then greatest(failed, unscored)
            else failed
        end as lost
    from graded_groups
),

lost_rollouts as (
    select rollout_id, step, stop_reason in ('sampler_error', 'environment_error', 'agent_error', 'replay_miss') as has_failed
    from graded_rollouts
    where is_training and (reward is null or stop_reason in ('sampler_error', 'environment_error', 'agent_error', 'replay_miss'))
    order by has_failed desc, step desc, rollout_id
    limit 3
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
    (select array_agg(rollout_id order by has_failed desc, step desc, rollout_id) from lost_rollouts) as examples,
    share['mean'] as share
from course
where share['low'] > $share
