-- One row per rollout: 1 for the right answer, less a cost for each token. The parser is too forgiving.
-- rollbook: params.token_cost = 0.02
select
    rollouts.rollout_id,
    exact_match(coalesce(tagged(final_text, 'final_output'), tagged(final_text, 'answer')), expected)::double
        - $token_cost * sampled_tokens as reward
from rollouts
inner join tasks using (run_id, task_id)
