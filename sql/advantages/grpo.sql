-- One row per rollout: (reward - group mean) / (group sample standard deviation + 1e-6).
select rollout_id, deviation / (group_std + 1e-6) as advantage
from centred_rewards
