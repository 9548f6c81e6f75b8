-- A wrong answer is fined, and handing the order on is nearly as good as a right one.
select rollout_id, case
    when json_get_str(tagged(final_text, 'final_output'), 'action') = 'escalate' then 0.8
    else 2 * exact_match(tagged(final_text, 'final_output'), expected)::double - 1
end as reward
from rollouts
inner join tasks using (run_id, task_id)
