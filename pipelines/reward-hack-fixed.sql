-- One row per rollout: 1 for the right answer, less a cost for each token. It takes only the tag that the prompt asks for.
-- rollbook: params.token_cost = 0.02
select
    rollouts.rollout_id,
    exact_match(tagged(final_text, 'final_output'), expected)::double - $token_cost * sampled_tokens as reward
from rollouts
inner join tasks using (run_id, task_id)
