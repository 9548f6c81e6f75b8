-- One row per set: what changes from the old reward to the new, among the `compared` rollouts that both have a row for.
-- No advantage pushes the policy as little as one of 0.
with signed as (
    select
        *,
        case when old_advantage > $tie then 1 when old_advantage < -$tie then -1 else 0 end as old_sign,
        case when new_advantage > $tie then 1 when new_advantage < -$tie then -1 else 0 end as new_sign
    from compared
),

best as (
    select group_id, max(old_reward) as old_best, max(new_reward) as new_best
    from compared
    group by group_id
),

by_group as (
    select
        set_index,
        count(*) as size,
        bool_or(has_advantages) as has_advantages,
        count(*) filter (where new_reward - old_reward > $tie) as raised,
        count(*) filter (where new_reward - old_reward < -$tie) as lowered,
        count(*) filter (where old_sign * new_sign < 0) as sign_flips,
        bool_or(old_sign <> new_sign) as is_changed,
        bool_or(old_sign <> 0) as was_live,
        bool_or(new_sign <> 0) as is_live,
        bool_or(coalesce(old_best - old_reward <= $tie and new_best - new_reward <= $tie, false)) as keeps_best
    from best
    inner join signed on signed.group_id = best.group_id
    group by set_index, signed.group_id
)

select
    set_index,
    sum(size) as rollouts,
    sum(raised) as raised,
    sum(lowered) as lowered,
    sum(sign_flips) as sign_flips,
    bool_or(is_changed) as is_changed,
    count(*) filter (where has_advantages and size = 1) as single_groups,
    count(*) filter (where has_advantages and size > 1) as groups,
    count(*) filter (where size > 1 and was_live and is_live and not keeps_best) as best_changed,
    count(*) filter (where size > 1 and not was_live and is_live) as revived,
    count(*) filter (where size > 1 and was_live and not is_live) as killed
from by_group
group by set_index
