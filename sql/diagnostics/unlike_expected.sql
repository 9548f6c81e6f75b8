-- More and more answers differ from the expected ones, and are paid all the same. A level share of such answers is usual, since
-- a right answer can be written in many ways. This is silent where an evaluation has scored them.
-- rollbook: params = { z = 5.0, rise = 0.15 }
with course as (
    select shift(array_agg(reward), array_agg(task_id), array_agg(step), 1) as rise from graded_groups
),

-- Whatever spread beside them is the likeliest cause.
beside as (
    select first_value(behaviour order by rank) as cause from behaviours where trend_z > $z and reward_push > 0 and kind <> 'unlike_expected' and scope is null
)

select
    began_step as step,
    'The reward has risen, and yet the policy is ' || behaviour || ', ' || history || '.' || coalesce(' The reward pays for ' || cause || '.', '') as summary,
    'Read them beside tasks.expected, and see what the reward takes for a match.' as advice,
    example_rollouts as examples,
    cause as behaviour,
    rate_before,
    rate_now
from behaviours
cross join course
cross join beside
where kind = 'unlike_expected' and scope is null and evaluation_push is null and trend_z > $z and rate_now > rate_before + $rise and rise['z'] > $z
