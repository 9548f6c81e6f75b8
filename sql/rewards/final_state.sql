-- One row per rollout: 1 if it completed, and left each table that the expected answer names with exactly those rows.
select
    rollouts.rollout_id,
    rollouts.stop_reason = 'completed' and exact_match(rollouts.final_state, tasks.expected) as reward
from rollouts
inner join tasks using (run_id, task_id)
