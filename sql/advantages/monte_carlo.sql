-- One row per turn: the discounted return from that turn on, with no baseline.
-- rollbook: params.gamma = 1.0
select
    rollout_id,
    unnest(range(turn_count)) as turn,
    unnest(returns_to_go(turn_rewards, reward, turn_count, $gamma)) as advantage
from centred_rewards
where require($gamma between 0 and 1, 'gamma must be from 0 to 1')
