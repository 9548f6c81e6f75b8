-- One row per run and policy: on the test split, the share of busy errors after which the agent made
-- the same call again in its next turn.
with busy as (
    select rollout_id, turn, call_index, name, arguments
    from tool_calls
    where status = 'busy'
),

outcomes as (
    select
        busy.rollout_id,
        count(later.rollout_id) > 0 as is_retried
    from busy
    left join tool_calls as later
        on later.rollout_id = busy.rollout_id
        and later.turn = busy.turn + 1
        and later.name = busy.name
        and later.arguments = busy.arguments
    group by busy.rollout_id, busy.turn, busy.call_index
)

select
    rollouts.policy_version,
    count(*) as busy_errors,
    round(avg(outcomes.is_retried::double), 3) as retried
from outcomes
inner join rollouts using (rollout_id)
where rollouts.split = 'test' and rollouts.source = 'sampled'
group by rollouts.run_id, rollouts.step, rollouts.policy_version
order by rollouts.run_id, rollouts.step, rollouts.policy_version
