-- One row per sampled or imported rollout, with its reward beside the evaluation's verdict.
-- A failure is overpaid if it earns what the median success does under the same reward. Where there is no success, that is
-- taken to be 1, unless the reward is plainly on another scale. A reward of nothing is never too much.
with pay as (
    select
        run_id,
        reward_version,
        coalesce(median(reward) filter (where success = 1), case when max(reward) <= 1 + 1e-9 then 1 end) as fair,
        least(min(reward), 0) as nothing,
        greatest(max(reward), 1) as most
    from scored_rollouts
    group by run_id, reward_version
)

select
    graded.* exclude (reward_version),
    -- From 0 to 1 on any scale. A reward that is already within those stays as it is.
    (reward - nothing) / (most - nothing) as scaled_reward,
    case when success is not null and reward is not null then success = 0 and reward >= fair - 1e-9 and reward > nothing end as is_overpaid
from pay
inner join scored_rollouts as graded on pay.run_id = graded.run_id and pay.reward_version = graded.reward_version
