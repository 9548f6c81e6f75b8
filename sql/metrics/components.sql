-- One row per component of the reward or the evaluation: its mean over the rollouts that have it.
-- Each name is stored after `rollout/`, `val/` or `test/`. A reward can make names up, so the commonest 100 are kept.
with named as (
    select kind, components, unnest(json_object_keys(components)) as component
    from rewards
    where components is not null and reward is not null
)

select
    case when kind = 'training' then 'reward' else 'evaluation' end || '/components/' || component as name,
    avg(try_cast(json_get_json(components, component) as double)) as value
from named
where component is not null
group by kind, component
order by count(*) desc, name
limit 100
