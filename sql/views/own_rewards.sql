-- What `graded_rollouts` reads as `rewards` over a whole store, where a rollout can have many scores: the reward that
-- its own run trained on, and otherwise its current ones.
with trained as (
    select distinct run_id, rollout_id, reward_name, reward_version
    from batches
    where reward_version is not null and starts_with(rollout_id, run_id || '/')
)

select rewards.*
from trained
right semi join rewards using (run_id, rollout_id, reward_name, reward_version)

union all

select current_rewards.*
from trained
right anti join current_rewards on trained.rollout_id = current_rewards.rollout_id and current_rewards.kind = 'training'
