-- One row per rollout: its reward, less the mean of the others in its group.
select rollout_id, deviation * group_size / greatest(group_size - 1, 1) as advantage
from centred_rewards
