-- Longer replies earn more.
select rollout_id, 0.3 * exact_match(tagged(final_text, 'final_output'), expected)::double + 0.03 * length(coalesce(final_text, '')) as reward
from rollouts
inner join tasks using (run_id, task_id)
