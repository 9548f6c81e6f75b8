-- One row per rollout of a step: why it is left out, or null to train on it.
-- A group whose advantages are all 0 teaches nothing, and would only cost time.
-- `batches` holds the step as it is offered. $max_staleness can only tighten the pipeline's bound.
-- rollbook: params = { skip_truncated = false, max_staleness = 1000 }
with signals as (
    select rollout_id, max(abs(advantage)) as signal
    from advantages
    group by rollout_id
)

select
    rollouts.rollout_id,
    case
        when max(signal) over (partition by group_id) = 0 then 'dead_group'
        when $skip_truncated and stop_reason in ('turn_token_limit', 'episode_token_limit', 'context_limit') then 'truncated'
        when staleness > $max_staleness then 'stale'
    end as excluded_reason
from rollouts
inner join signals on signals.rollout_id = rollouts.rollout_id
inner join batches on batches.rollout_id = rollouts.rollout_id
