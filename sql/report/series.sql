-- One row per point of a curve. The warmed-up policy, or else the base one, stands at step 0.
with by_step as (
    select
        step,
        unnest(['reward', 'success', 'completed', 'success_if_completed', 'dead', 'inverted', 'truncated', 'out_of_turns', 'failed']) as name,
        unnest([
            avg(reward), avg(success), avg(completed), avg(success_if_completed), avg(dead),
            avg(case when success is not null then coalesce(inverted, 0) end), avg(truncated), avg(out_of_turns), avg(failed)
        ]) as value
    from graded_groups
    group by step
)

select name, step, value from by_step where value is not null
union all
select name, step, last_value(value order by phase)
from metrics
where phase = 'rl' or step = 0
group by name, step
order by name, step
