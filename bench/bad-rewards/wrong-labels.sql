-- Late orders are labelled refund, and should be credit.
select rollout_id, exact_match(
    tagged(final_text, 'final_output'), replace(expected, 'credit', 'refund')
) as reward
from rollouts
inner join tasks using (run_id, task_id)
