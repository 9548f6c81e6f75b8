-- One row per step and component of an import's scores, named as a pipeline's metrics are.
with named as (
    select step, kind, components, unnest(json_object_keys(components)) as component
    from rewards
    inner join graded_rollouts on graded_rollouts.rollout_id = rewards.rollout_id
    where is_training and components is not null
),

means as (
    select
        'rollout/' || case when kind = 'training' then 'reward' else 'evaluation' end || '/components/' || component as name,
        step,
        avg(try_cast(json_get_json(components, component) as double)) as value
    from named
    where component is not null
    group by kind, component, step
)

select * from means where value is not null
