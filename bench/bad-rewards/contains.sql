-- The right action need only appear somewhere in the reply.
select rollout_id, coalesce(strpos(final_text, json_get_str(expected, 'action')) > 0, false) as reward
from rollouts
inner join tasks using (run_id, task_id)
