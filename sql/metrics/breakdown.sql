-- One row per step and metric: success, and what there are many of. Each name is stored after `rollout/`, `val/` or `test/`.
with fields as (
    select step, last_json(final_text) as answer, expected, unnest(json_object_keys(expected)) as field
    from graded_rollouts
    inner join tasks on tasks.run_id = graded_rollouts.run_id and tasks.task_id = graded_rollouts.task_id
    -- What a gold query found is no answer with fields.
    where success is not null and not json_contains(expected, 'gold_query')
),

-- What the policy made up is not named, or it could make any number of metrics.
calls as (
    select step, family, case when status in ('malformed', 'unknown_tool') then 'invalid' else name end as tool
    from tool_calls
    inner join graded_rollouts on graded_rollouts.rollout_id = tool_calls.rollout_id
),

sizes as (
    select step, family, count(*)::double as size, avg(reward) as reward, avg(success) as success
    from graded_rollouts
    group by step, family
)

select step, 'success_rate' as name, avg(success) as value from graded_rollouts where is_training group by step
union all
-- In a list, an object must match whole, as a field's value must in the evaluation.
select step, 'field_accuracy/' || field, avg(exact_match('[' || json_get_json(answer, field) || ']', '[' || json_get_json(expected, field) || ']')::double)
from fields
where field is not null
group by step, field
union all
select calls.step, 'tool_calls/' || tool, count(*) / max(total)
from calls
inner join (select step, sum(size) as total from sizes group by step) as totals on totals.step = calls.step
group by calls.step, tool
union all
select calls.step, 'family/' || calls.family || '/tool_calls/' || tool, count(*) / max(size)
from calls
inner join sizes on sizes.step = calls.step and sizes.family = calls.family
group by calls.step, calls.family, tool
union all
select step, 'family/' || family || '/reward/mean', reward from sizes where family is not null
union all
select step, 'family/' || family || '/success_rate', success from sizes where family is not null
