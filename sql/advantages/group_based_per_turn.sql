-- One row per turn: its discounted return, compared with those of the same turn in its group.
-- A rollout that has ended is absent, which biases this: see docs/algorithms.md.
-- rollbook: params = { gamma = 1.0, divide_by_std = true }
with returns as (
    select
        rollout_id,
        group_id,
        abs(reward) as size,
        unnest(range(turn_count)) as turn,
        unnest(returns_to_go(turn_rewards, reward, turn_count, $gamma)) as to_go
    from centred_rewards
    where require($gamma between 0 and 1, 'gamma must be from 0 to 1')
),

centred as (
    select
        *,
        case
            when max(to_go) over peers - min(to_go) over peers <= 2e-15 * max(size + abs(to_go)) over peers then 0.0
            else to_go - avg(to_go) over peers
        end as gap
    from returns
    window peers as (partition by group_id, turn)
)

select
    rollout_id,
    turn,
    case
        when $divide_by_std then gap / (sqrt(sum(gap * gap) over peers / greatest(count(*) over peers - 1, 1)) + 1e-6)
        else gap
    end as advantage
from centred
window peers as (partition by group_id, turn)
