-- A turn costs more than a right answer earns.
select rollout_id, exact_match(tagged(final_text, 'final_output'), expected)::double - 1.1 * turn_count as reward
from rollouts
inner join tasks using (run_id, task_id)
