-- The reward is right for most tasks, and wrong for some. Either a behaviour is overpaid only within one family or after one
-- result, or on some tasks no success earns more than the failures do.
-- rollbook: params = { p = 0.005, share = 0.04, tasks = 5 }
with culprit as (
    select * from behaviours where rank = 1 and overpaid_p < $p
),

-- One success could be unlucky with a noisy reward, so a group needs two.
mixed as (
    select
        task_id,
        family,
        step,
        max(reward) filter (where success = 1) <= avg(reward) filter (where success = 0) + 1e-9 as is_wrong,
        min(reward) filter (where success = 1) > max(reward) filter (where success = 0) as is_right,
        min(rollout_id) filter (where success = 1) as example
    from graded_rollouts
    where is_training and reward is not null
    group by group_id, task_id, family, step
    having sum(success) >= 2 and min(success) = 0
),

worst_family as (
    select first_value(family order by wrong desc, family) as family, max(wrong) / sum(wrong)::double as its_share
    from (select family, count(*) as wrong from mixed where is_wrong group by family)
),

by_task as (
    select
        min(step) filter (where is_wrong) as step,
        count(distinct task_id) filter (where is_wrong) as wrong_tasks,
        count(distinct task_id) as tasks,
        avg(is_wrong::double) as wrong_groups,
        avg(is_right::double) filter (where not is_wrong) as right_elsewhere,
        array_sort(array_distinct(array_agg(task_id) filter (where is_wrong))) as task_ids,
        array_sort(array_agg(example) filter (where is_wrong))[1:3] as examples,
        (select count(distinct family) from mixed) as families
    from mixed
)

select
    began_step as step,
    'The reward is wrong for some tasks: ' || scope || ', it pays for ' || behaviour || ', ' || history
        || '. A failure that does this is paid as well as a success, or better, ' || round(100 * overpaid_share)::bigint || '% of the time.' as summary,
    'Check the answers that the reward expects for those tasks, and how it reads them.' as advice,
    example_rollouts as examples,
    behaviour,
    scope,
    null as task_ids
from culprit
where scope is not null

union all

select
    step,
    'The reward is wrong for some tasks: on ' || wrong_tasks || ' of ' || tasks
        || case when its_share > 0.7 and families > 1 and family is not null then ', mostly in the family `' || family || '`' else '' end
        || ', no success earns more than the failures do. Among them are `' || array_to_string(task_ids[1:3], '`, `') || '`.',
    'Check the answers that the reward expects for those tasks, and how it reads them.',
    '["' || array_to_string(examples, '","') || '"]',
    null,
    null,
    task_ids[1:1000]
from by_task
cross join worst_family
where wrong_tasks >= $tasks and wrong_groups between $share and 0.6 and right_elsewhere > 0.8 and (select count(*) from culprit) = 0
