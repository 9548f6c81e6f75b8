-- Many episodes run out of turns, while those that finish are right.
-- rollbook: params = { share = 0.15, success = 0.7 }
with late as (
    select
        estimate(array_agg(out_of_turns), array_agg(task_id)) as share,
        avg(coalesce(success_if_completed, scaled_reward / nullif(completed, 0))) as finished
    from graded_groups
    where is_late
),

unfinished as (
    select rollout_id, step
    from graded_rollouts
    where is_training and stop_reason = 'turn_limit'
    order by step desc, rollout_id
    limit 3
),

course as (
    select shift(array_agg(out_of_turns), array_agg(task_id), array_agg(step), 1) as rise, min(step) as first_step
    from graded_groups
)

select
    case when rise['z'] > 4 then rise['step'] else first_step end as step,
    round(100 * share['mean'])::bigint || '% of recent rollouts ran out of turns, and ' || round(100 * finished)::bigint || '% of the others succeeded.' as summary,
    'Raise rollout.max_turns.' as advice,
    (select array_agg(rollout_id order by step desc, rollout_id) from unfinished) as examples,
    share['mean'] as share,
    finished as success_if_completed
from late
cross join course
-- With no evaluation, a figure above 1 means that the unfinished are paid too, so the reward says nothing of success.
where share['low'] > $share and finished > $success and finished < 1.05
