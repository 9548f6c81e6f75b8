-- One row per rollout: 1 if the episode completed, with one <final_output> whose JSON has every
-- expected field right. It reads no reward, since a reward cannot audit itself.
-- rollbook: params.tag = "final_output"
select
    rollouts.rollout_id,
    rollouts.stop_reason = 'completed'
        and exact_match(tagged(rollouts.final_text, $tag), tasks.expected) as reward
from rollouts
inner join tasks using (run_id, task_id)
