-- One row per sampled or imported rollout. A score is null unless it has just one of that kind, as it does in `diagnose`.
with scores as (
    select
        rollout_id,
        case when count(*) filter (where kind = 'training') = 1 then max(reward) filter (where kind = 'training') end as reward,
        max(reward_version) filter (where kind = 'training') as reward_version,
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
),

-- A failure is overpaid if it earns what the median success does under the same reward. Where there is no success, that is
-- taken to be 1, unless the reward is plainly on another scale. A reward of nothing is never too much.
pay as (
    select
        run_id,
        reward_version,
        coalesce(median(reward) filter (where success = 1), case when max(reward) <= 1 + 1e-9 then 1 end) as fair,
        least(min(reward), 0) as nothing,
        greatest(max(reward), 1) as most
    from graded
    group by run_id, reward_version
)

select
    graded.* exclude (reward_version),
    -- From 0 to 1 on any scale. A reward that is already within those stays as it is.
    (reward - nothing) / (most - nothing) as scaled_reward,
    case when success is not null and reward is not null then success = 0 and reward >= fair - 1e-9 and reward > nothing end as is_overpaid
from graded
inner join pay on pay.run_id = graded.run_id and pay.reward_version = graded.reward_version
