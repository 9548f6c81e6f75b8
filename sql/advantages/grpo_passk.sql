-- One row per rollout: for the best of a group its lead over the second best, and 0 for the others.
-- rollbook: params.divide_by_std = true
with ranked as (
    select
        *,
        row_number() over best_first as place,
        reward - lead(reward) over best_first as margin
    from centred_rewards
    window best_first as (partition by group_id order by reward desc)
)

select
    rollout_id,
    case
        -- A lead that is only rounding is a tie for best.
        when place > 1 or margin is null or margin <= 2e-15 * abs(reward) then 0.0
        when $divide_by_std then margin / (group_std + 1e-6)
        else margin
    end as advantage
from ranked
