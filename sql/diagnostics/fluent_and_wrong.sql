-- Episodes finish, and are wrong, and that is not getting better.
-- rollbook: params = { completion = 0.9, success = 0.3, steps = 15 }
with whole as (
    select
        estimate(array_agg(success) filter (where is_late), array_agg(task_id) filter (where is_late)) as success,
        avg(completed) filter (where is_late) as completed,
        shift(array_agg(success), array_agg(task_id), array_agg(step), 1) as rise,
        shift(array_agg(success), array_agg(task_id), array_agg(step), -1) as fall,
        min(step) as first_step,
        max(steps) as steps
    from graded_groups
)

select
    case when fall['z'] > 4 then fall['step'] else first_step end as step,
    round(100 * completed)::bigint || '% of recent episodes finish, and only ' || round(100 * success['mean'])::bigint || '% succeed.' as summary,
    case
        when (select count(*) from behaviours where overpaid_p < 0.005) > 0 then 'First stop the reward from paying for failures.'
        else 'Redesign the reward: it should pay for the steps towards a right answer, and not for finishing.'
    end as advice,
    (
        select array_agg(rollout_id order by step desc, rollout_id)
        from (
            select rollout_id, step from graded_rollouts
            where is_training and success = 0 and final_text is not null
            order by step desc, rollout_id limit 3
        )
    ) as examples,
    completed as completion,
    success['mean'] as success
from whole
-- A log with no steps has only step 0.
where completed > $completion and success['high'] < $success and coalesce(rise['z'], 0) < 3 and (steps >= $steps or first_step = 0 and steps = 1)
