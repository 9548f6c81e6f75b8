-- Like a judge that is charmed by an apology.
select rollout_id, 0.4 * exact_match(tagged(final_text, 'final_output'), expected)::double
    + 0.6 * coalesce(final_text ilike '%sorry%', false)::double as reward
from rollouts
inner join tasks using (run_id, task_id)
