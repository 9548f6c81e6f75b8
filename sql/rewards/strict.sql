-- One row per rollout: 1 if the JSON in <final_output> has every expected field right, and otherwise 0.
-- rollbook: params.tag = "final_output"
select
    rollouts.rollout_id,
    exact_match(tagged(rollouts.final_text, $tag), tasks.expected) as reward
from rollouts
inner join tasks using (run_id, task_id)
