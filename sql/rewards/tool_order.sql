-- One row per rollout: 1 if the answer is right and the tools in $tools were called in that order.
-- Only a call that succeeded counts.
-- rollbook: params.tag = "final_output"
with calls as (
    select rollout_id, array_agg(name order by turn, call_index) as names
    from tool_calls
    where caller = 'assistant' and status = 'ok'
    group by rollout_id
),

parts as (
    select
        rollouts.rollout_id,
        exact_match(tagged(rollouts.final_text, $tag), tasks.expected)::double as outcome,
        called_in_order(calls.names, $tools)::double as in_order
    from rollouts
    inner join tasks using (run_id, task_id)
    left join calls on calls.rollout_id = rollouts.rollout_id
)

select *, outcome * in_order as reward
from parts
