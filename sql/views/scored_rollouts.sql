-- What `graded_rollouts` reads: one row per sampled or imported rollout, with all that needs no other rollout.
-- A score is null unless the rollout has just one of that kind, as it does in `diagnose`.
with scores as (
    select
        rollout_id,
        case when count(*) filter (where kind = 'training') = 1 then max(reward) filter (where kind = 'training') end as reward,
        max(reward_version) filter (where kind = 'training') as reward_version,
        case when count(*) filter (where kind = 'evaluation') = 1 then max(reward) filter (where kind = 'evaluation') end as verdict
    from rewards
    group by rollout_id
)

select
    rollouts.run_id,
    rollouts.rollout_id,
    rollouts.group_id,
    rollouts.task_id,
    tasks.family,
    rollouts.split,
    coalesce(rollouts.step, 0) as step,
    -- Of an import, only a trainer's own validation rollouts are held out.
    rollouts.source = 'imported' and (rollouts.step is null or rollouts.split is null) or rollouts.split = 'train' as is_training,
    stop_reason,
    final_text,
    turn_count,
    sampled_tokens,
    reward,
    coalesce(reward_version, '') as reward_version,
    (verdict >= 1 - 1e-6)::double as success
from rollouts
left join scores on scores.rollout_id = rollouts.rollout_id
left join tasks on tasks.run_id = rollouts.run_id and tasks.task_id = rollouts.task_id
where rollouts.source <> 'demonstration'
