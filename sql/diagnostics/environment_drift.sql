-- An episode's first call, which no earlier call can affect, gets another answer than the same call for the same task did.
with firsts as (
    select task_id, name, arguments, result, step, graded_rollouts.rollout_id
    from graded_rollouts
    inner join tool_calls on graded_rollouts.rollout_id = tool_calls.rollout_id
    where turn = 0 and call_index = 0 and status = 'ok'
),

-- Only these need sorting, and a healthy run has none.
varied as (
    select task_id, name, arguments
    from firsts
    group by task_id, name, arguments
    having min(result) <> max(result)
),

changed as (
    select *
    from (
        select *, first_value(result) over same_call as first_result, first_value(rollout_id) over same_call as first_rollout
        from varied
        right semi join firsts using (task_id, name, arguments)
        window same_call as (partition by task_id, name, arguments order by step, rollout_id)
    )
    where result <> first_result
)

select
    min(step) as step,
    'The same call of `' || name || '` has given different results, for ' || count(distinct task_id) || ' tasks.' as summary,
    'Pin the tool and its data, or replay it with environment.replay.' as advice,
    [first_value(first_rollout order by step, rollout_id), first_value(rollout_id order by step, rollout_id)] as examples,
    name as tool,
    count(*) as calls
from changed
group by name
order by calls desc, name
limit 1
