-- One row per rollout of a step: why it is left out, or null to train on it.
-- A group whose advantages are all 0 teaches nothing, and would only cost time.
select
    rollouts.rollout_id,
    case
        when max(abs(advantages.advantage)) over (partition by rollouts.group_id) = 0 then 'dead_group'
    end as excluded_reason
from rollouts
inner join advantages using (rollout_id)
