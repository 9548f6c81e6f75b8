-- One row per rollout: 1 if it completed, and its last query found the rows that the task's gold query finds.
-- It needs tasks.gold_query. Rows must be in order only if the gold query orders them.
-- rollbook: params.tool = "query"
with last_calls as (
    select rollout_id, last_value(result order by turn, call_index) as result
    from tool_calls
    where name = $tool and status <> 'unanswered'
    group by rollout_id
)

select
    rollouts.rollout_id,
    case
        when json_contains(tasks.expected, 'rows')
            then rollouts.stop_reason = 'completed' and rows_match(last_calls.result, tasks.expected)
    end as reward
from rollouts
inner join tasks using (run_id, task_id)
left join last_calls on last_calls.rollout_id = rollouts.rollout_id
