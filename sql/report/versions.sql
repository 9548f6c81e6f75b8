-- One row per step and version of a training reward, if there are several.
with means as (
    select 'version/' || reward_name || '@' || left(reward_version, 6) as name, coalesce(step, 0) as step, avg(reward) as value
    from rewards
    inner join rollouts on rollouts.rollout_id = rewards.rollout_id
    where kind = 'training' and reward is not null and (source = 'imported' and (step is null or split is null) or source <> 'demonstration' and split = 'train')
    group by 1, 2
)

select name, step, value
from (select *, min(name) over () <> max(name) over () as are_several from means)
where are_several
order by name, step
