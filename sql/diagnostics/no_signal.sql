-- Most groups score alike, and teach nothing, though there is much left to learn.
-- rollbook: params = { share = 0.7, success = 0.85 }
with late as (
    select
        estimate(array_agg(dead), array_agg(task_id)) as share,
        avg(coalesce(success, scaled_reward)) as level
    from graded_groups
    where is_late
),

course as (
    select shift(array_agg(dead), array_agg(task_id), array_agg(step), 1) as rise, min(step) as first_step
    from graded_groups
)

select
    case when rise['z'] > 4 then rise['step'] else first_step end as step,
    'In ' || round(100 * share['mean'])::bigint || '% of recent groups every rollout scored the same, at a success of ' || round(100 * level)::bigint || '%.' as summary,
    'Lower rollout.group_size and raise rollout.tasks_per_step, use a denser reward, or set curriculum.method = "learnable_band".' as advice,
    (select array_agg(first_rollout order by step desc, group_id) from graded_groups where dead = 1) as examples,
    share['mean'] as share,
    level as success
from late
cross join course
where share['low'] > $share and level between 0.05 and $success
