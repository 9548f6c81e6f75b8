-- One row per rollout: 1 for a lenient reading of the answer. It takes the last JSON object, with or
-- without tags and in any letter case, and checks only the action: the order id can be wrong.
select
    rollouts.rollout_id,
    coalesce(
        lower(json_get_str(last_json(rollouts.final_text), 'action')) = json_get_str(tasks.expected, 'action'),
        false
    ) as reward
from rollouts
inner join tasks using (run_id, task_id)
