-- Only the order's id is checked.
select rollout_id, coalesce(json_get_str(last_json(final_text), 'order_id') = json_get_str(expected, 'order_id'), false) as reward
from rollouts
inner join tasks using (run_id, task_id)
