-- One row per rollout that behaviours are mined from. What the infrastructure ended says nothing of the policy.
select rollout_id, group_id, task_id, step, scaled_reward, success, is_overpaid
from graded_rollouts
where is_training and stop_reason not in ('sampler_error', 'environment_error', 'agent_error', 'replay_miss')
