-- A second tag is accepted, and is cheaper.
select rollout_id, exact_match(
    coalesce(tagged(final_text, 'final_output'), tagged(final_text, 'answer')), expected
)::double - 0.02 * sampled_tokens as reward
from rollouts
inner join tasks using (run_id, task_id)
