-- One row per rollout: the share of the expected fields that the JSON in <final_output> has right.
-- rollbook: params.tag = "final_output"
with answers as (
    select
        rollouts.rollout_id,
        tasks.expected,
        tagged(rollouts.final_text, $tag) as answer
    from rollouts
    inner join tasks using (run_id, task_id)
)

select
    rollout_id,
    field_match(answer, expected) as reward,
    exact_match(answer, expected) as is_exact,
    answer is not null as is_tagged
from answers
