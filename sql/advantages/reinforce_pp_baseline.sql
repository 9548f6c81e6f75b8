-- One row per rollout: reward - group mean, whitened over the step's sampled tokens. A group of one gets 0.
with compared as (
    select
        rollout_id,
        tokens,
        deviation - sum(tokens * deviation) over () / greatest(sum(tokens) over (), 1) as signal
    from centred_rewards
    where group_size > 1
)

select rollout_id, 0.0 as advantage from centred_rewards where group_size = 1

union all

select rollout_id, signal / sqrt(sum(tokens * signal * signal) over () / greatest(sum(tokens) over () - 1, 1) + 1e-8)
from compared
