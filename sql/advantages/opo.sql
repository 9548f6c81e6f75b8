-- One row per rollout: its reward, less the group's mean weighted by sampled tokens.
select
    rollout_id,
    deviation - sum(tokens * deviation) over in_group / greatest(sum(tokens) over in_group, 1) as advantage
from centred_rewards
window in_group as (partition by group_id)
