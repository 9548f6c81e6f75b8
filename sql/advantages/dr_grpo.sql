-- One row per rollout: reward - group mean. Undivided, a group that is nearly tied stays a small signal.
select rollout_id, deviation as advantage
from centred_rewards
