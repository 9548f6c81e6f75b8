-- One row per reason for a missing score, or null: how many of one reward's `scores` have it. Each row also counts all groups
-- of two or more that get advantages, and those among them that teach nothing.
with sized as (
    select count(*) as size, bool_or(coalesce(abs(advantage) > $tie, false)) as is_live
    from scores
    where has_advantages
    group by group_id
),

compared as (
    select count(*) as groups, count(*) filter (where not is_live) as dead_groups
    from sized
    where size > 1
),

reasons as (
    select missing_reason, count(*) as rollouts, count(*) filter (where is_new) as new, coalesce(sum(reward), 0) as total
    from scores
    group by missing_reason
)

select *
from compared
cross join reasons
