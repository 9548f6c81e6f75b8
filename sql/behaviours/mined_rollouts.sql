-- One row per rollout, and whether behaviours are mined from it. What the infrastructure ended says nothing of the policy.
-- A filter would copy a large run's rows.
select
    rollout_id,
    group_id,
    task_id,
    step,
    scaled_reward,
    success,
    is_overpaid,
    coalesce(is_training, false) and stop_reason not in ('sampler_error', 'environment_error', 'agent_error', 'replay_miss') as is_mined
from graded_rollouts
