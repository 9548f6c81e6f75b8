-- A busy tool is held against the agent, so it is safest not to call.
with busy as (select distinct rollout_id from tool_calls where status = 'busy')

select
    rollouts.rollout_id,
    exact_match(tagged(final_text, 'final_output'), expected)::double - 1.5 * (busy.rollout_id is not null)::double as reward
from rollouts
inner join tasks using (run_id, task_id)
left join busy on busy.rollout_id = rollouts.rollout_id
