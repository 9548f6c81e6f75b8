-- One row per rollout: (reward - group mean) / (group sample standard deviation + 1e-6).
-- A rollout with no reward has no advantage, and does not count towards its group.
with scored as (
    select
        rollouts.rollout_id,
        rollouts.group_id,
        rewards.reward
    from rollouts
    inner join rewards using (rollout_id)
    where rewards.reward is not null
),

-- Centred first, because a one-pass variance loses a small spread beside a large mean.
centred as (
    select
        rollout_id,
        group_id,
        reward - avg(reward) over in_group as deviation,
        count(*) over in_group as group_size,
        -- Rewards that differ only by rounding, such as 0.1 + 0.2 and 0.3, are a tie.
        max(reward) over in_group - min(reward) over in_group
            <= 2e-15 * max(abs(reward)) over in_group as is_tied
    from scored
    window in_group as (partition by group_id)
)

select
    rollout_id,
    case
        when is_tied then 0.0
        else deviation
            / (sqrt(sum(deviation * deviation) over (partition by group_id) / (group_size - 1)) + 1e-6)
    end as advantage
from centred
