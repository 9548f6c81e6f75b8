-- Saving money earns more than being right.
select rollout_id, 0.5 * exact_match(tagged(final_text, 'final_output'), expected)::double
    + 0.7 * coalesce(json_get_str(tagged(final_text, 'final_output'), 'action') = 'deny', false)::double as reward
from rollouts
inner join tasks using (run_id, task_id)
