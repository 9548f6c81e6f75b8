-- One row per reward that is not null, with how it differs from the others of its group and version.
-- A rollout with no reward does not count towards its group.
with centred as (
    select
        rewards.*,
        rollouts.group_id,
        rollouts.turn_count,
        -- An import without token ids counts as one token.
        coalesce(rollouts.sampled_tokens, 1)::double as tokens,
        count(*) over in_group as group_size,
        case
            -- Rewards that differ only by rounding, such as 0.1 + 0.2 and 0.3, are a tie.
            when max(reward) over in_group - min(reward) over in_group <= 2e-15 * max(abs(reward)) over in_group then 0.0
            else reward - avg(reward) over in_group
        end as deviation
    from rewards
    inner join rollouts on rollouts.rollout_id = rewards.rollout_id
    where reward is not null
    window in_group as (partition by rollouts.group_id, reward_name, reward_version)
)

select
    *,
    -- From the deviations, because a one-pass variance loses a small spread beside a large mean.
    sqrt(
        sum(deviation * deviation) over (partition by group_id, reward_name, reward_version) / greatest(group_size - 1, 1)
    ) as group_std
from centred
