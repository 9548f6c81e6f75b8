-- One row for a run. Its success is a mean over tasks, and its interval counts tasks, since a task's rollouts are alike.
with tasks_passed as (
    select avg(success) as success
    from graded_rollouts
    where success is not null
    group by task_id
),

success as (
    select avg(success) as rate, wilson_low(sum(success), count(*)) as low, wilson_high(sum(success), count(*)) as high
    from tasks_passed
),

counts as (
    select
        count(*) as rollouts,
        count(*) filter (where is_overpaid) as paid_failures,
        count(*) filter (where reward is null) as unscored,
        count(*) filter (where success is null) as unaudited
    from graded_rollouts
)

select * from counts cross join success
