-- One row per rollout: 1 if it ended on a query that runs, right or not. It pays for repairing a failed query long
-- before the repairs are right, and it tells apart the rollouts of a question that none of them solves.
select
    rollouts.rollout_id,
    count(*) filter (where tool_calls.status = 'ok') > 0 as reward
from rollouts
left join tool_calls on tool_calls.rollout_id = rollouts.rollout_id
group by rollouts.rollout_id
