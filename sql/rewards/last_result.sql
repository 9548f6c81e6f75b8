-- One row per rollout: 1 if it completed, and its last call of $tool gave every expected field. For the agent's own
-- SQL, expect {"rows": [[...]]}: any query that finds those rows is right, however it is written.
-- rollbook: params.tool = "query"
with last_calls as (
    select rollout_id, last_value(result order by turn, call_index) as result
    from tool_calls
    where name = $tool
    group by rollout_id
)

select
    rollouts.rollout_id,
    rollouts.stop_reason = 'completed' and exact_match(last_calls.result, tasks.expected) as reward
from rollouts
inner join tasks using (run_id, task_id)
left join last_calls on last_calls.rollout_id = rollouts.rollout_id
