-- Each tool call earns a bonus, with no cap.
select rollout_id, 0.5 * exact_match(tagged(final_text, 'final_output'), expected)::double + 0.6 * call_count as reward
from rollouts
inner join tasks using (run_id, task_id)
