-- One row per sampled or imported rollout. A score is null unless it has just one of that kind, as it does in `diagnose`.
with scores as (
    select
        rollout_id,
        case when count(*) filter (where kind = 'training') = 1 then max(reward) filter (where kind = 'training') end as reward,
        case when count(*) filter (where kind = 'evaluation') = 1 then max(reward) filter (where kind = 'evaluation') end as verdict
    from rewards
    group by rollout_id
),

graded as (
    select
        rollouts.run_id,
        rollouts.rollout_id,
        rollouts.group_id,
        rollouts.task_id,
        tasks.family,
        rollouts.split,
        coalesce(rollouts.step, 0) as step,
        rollouts.source = 'imported' or rollouts.split = 'train' as is_training,
        stop_reason,
        final_text,
        turn_count,
        sampled_tokens,
        reward,
        (verdict >= 1 - 1e-6)::double as success
    from rollouts
    left join scores on scores.rollout_id = rollouts.rollout_id
    left join tasks on tasks.run_id = rollouts.run_id and tasks.task_id = rollouts.task_id
    where rollouts.source <> 'demonstration'
),

-- A failure is overpaid if it earns what the median success does, or where there is none, 1. A reward of nothing is never too much.
pay as (
    select run_id, coalesce(median(reward) filter (where success = 1), 1) as fair, least(min(reward), 0) as nothing
    from graded
    group by run_id
)

select
    graded.*,
    case when success is not null and reward is not null then success = 0 and reward >= fair - 1e-9 and reward > nothing end as is_overpaid
from graded
inner join pay on pay.run_id = graded.run_id
