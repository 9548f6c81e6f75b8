select rollout_id, seeded_random(rollout_id) as reward from rollouts
