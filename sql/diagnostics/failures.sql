-- The infrastructure ends many episodes. They get no reward, so what is trained and measured may be a biased part.
-- rollbook: params = { share = 0.05 }
with late as (
    select
        estimate(array_agg(failed), array_agg(task_id)) as share
    from graded_groups
    where is_late
),

course as (
    select shift(array_agg(failed), array_agg(task_id), array_agg(step), 1) as rise, min(step) as first_step
    from graded_groups
)

select
    case when rise['z'] > 4 then rise['step'] else first_step end as step,
    round(100 * share['mean'])::bigint || '% of recent rollouts were ended by a failure or a missing recording.' as summary,
    'Read rollouts.error. For misses, record more, or name fewer key arguments.' as advice,
    (select array_agg(rollout_id order by step desc, rollout_id) from graded_rollouts where is_training and stop_reason in ('sampler_error', 'environment_error', 'agent_error', 'replay_miss')) as examples,
    share['mean'] as share
from late
cross join course
where share['low'] > $share
