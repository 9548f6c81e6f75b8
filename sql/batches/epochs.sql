-- One row per draw, in order: every task once per epoch, and each epoch in a new order.
-- A task that is appended joins the epoch under way.
with pool as (
    select array_agg(task_id order by task_id) as task_ids, count(*) as size
    from tasks
),

under_way as (
    select coalesce(max(epoch), 0) as first_epoch
    from draws
),

epochs as (
    select task_ids, size, unnest(range(first_epoch, first_epoch + $count / greatest(size, 1) + 2)) as epoch
    from pool
    cross join under_way
),

planned as (
    select
        epoch,
        unnest(range(size)) as place,
        unnest(seeded_shuffle(task_ids, $seed || '/tasks/' || epoch)) as task_id
    from epochs
)

select planned.task_id, planned.epoch
from planned
left anti join draws on draws.task_id = planned.task_id and draws.epoch = planned.epoch
order by planned.epoch, place
limit $count
