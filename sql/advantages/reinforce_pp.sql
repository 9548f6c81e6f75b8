-- One row per rollout: its reward, whitened over all the step's sampled tokens. Groups play no part.
with centred as (
    select
        rollout_id,
        tokens,
        case
            when max(reward) over () - min(reward) over () <= 2e-15 * max(abs(reward)) over () then 0.0
            else reward - sum(tokens * reward) over () / greatest(sum(tokens) over (), 1)
        end as signal
    from centred_rewards
)

select
    rollout_id,
    signal / sqrt(sum(tokens * signal * signal) over () / greatest(sum(tokens) over () - 1, 1) + 1e-8) as advantage
from centred
