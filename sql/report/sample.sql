-- One row per rollout of the groups to show, in the order in which they deserve the room: those of the findings'
-- $examples, and then by turns one where reward and evaluation disagree and one where they do not.
with judged as (
    select
        group_id,
        bool_or(array_has($examples, rollout_id)) as is_example,
        coalesce(bool_or(is_overpaid), false)
            or coalesce(max(reward) filter (where success = 0) > min(reward) filter (where success = 1) + 1e-9, false)
            or coalesce(bool_or(success = 1 and reward <= 0), false) as disagrees
    from listed
    group by group_id
),

chosen as (
    select *, row_number() over (partition by disagrees order by seeded_random(group_id)) as place
    from judged
    order by is_example desc, place, disagrees desc
    limit 2000
)

select * exclude (is_example, disagrees, place, member)
from (
    select
        listed.*,
        count(*) over (partition by chosen.group_id) as group_size,
        is_example,
        disagrees,
        place,
        row_number() over (
            partition by chosen.group_id order by array_has($examples, rollout_id) desc, is_overpaid desc nulls last, rollout_id
        ) as member
    from chosen
    inner join listed on listed.group_id = chosen.group_id
)
where member <= 16
order by array_has($examples, rollout_id) desc, is_example desc, place, disagrees desc, rollout_id
limit 2000
