-- One row per rollout for the strict outcome, and one for each turn that made progress: the first
-- successful call of a tool in $tools earns an equal share of $bonus. Calling it again earns nothing.
-- rollbook: params = { tag = "final_output", bonus = 0.2 }
with milestones as (
    select rollout_id, min(turn) as turn
    from tool_calls
    where caller = 'assistant' and status = 'ok' and array_has($tools, name)
    group by rollout_id, name
)

select rollout_id, turn, $bonus * count(*)::double / cardinality(array_distinct($tools)) as reward
from milestones
group by rollout_id, turn

union all

select rollouts.rollout_id, null, exact_match(tagged(rollouts.final_text, $tag), tasks.expected)::double
from rollouts
inner join tasks using (run_id, task_id)
