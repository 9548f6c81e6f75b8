-- One row per rollout: the strict outcome, less a cost for each turn and for each call that could not be run.
-- rollbook: params = { tag = "final_output", step_cost = 0.01, invalid_call_cost = 0.05 }
with invalid as (
    select rollout_id, count(*) as calls
    from tool_calls
    where caller = 'assistant' and status in ('malformed', 'unknown_tool', 'invalid_arguments')
    group by rollout_id
),

parts as (
    select
        rollouts.rollout_id,
        exact_match(tagged(rollouts.final_text, $tag), tasks.expected)::double as outcome,
        rollouts.turn_count as turns,
        coalesce(invalid.calls, 0) as invalid_calls
    from rollouts
    inner join tasks using (run_id, task_id)
    left join invalid on invalid.rollout_id = rollouts.rollout_id
)

select *, outcome - $step_cost * turns - $invalid_call_cost * invalid_calls as reward
from parts
