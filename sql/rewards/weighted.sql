-- One row per rollout, and per turn that a part pays: the weighted sum of a list of rewards, each kept as a component.
-- A part that gives null for a whole group does not apply to that task, and is left out, which changes no comparison
-- within the group. Any other missing part leaves the sum missing.
-- rollbook: params = { names = [""], weights = [1.0] }
with parts as (
    select unnest($names) as part, unnest($weights) as weight
),

scored as (
    select
        rewards.rollout_id,
        part,
        weight::double as weight,
        reward,
        turn_rewards,
        count(reward) over in_group > 0 or not bool_or(missing_reason = 'null') over in_group as applies
    from rewards
    inner join parts on parts.part = rewards.reward_name
    inner join rollouts on rollouts.rollout_id = rewards.rollout_id
    window in_group as (partition by rollouts.group_id, part)
),

by_turn as (
    select rollout_id, turn, sum(weight * earned) as reward
    from (
        select rollout_id, weight, unnest(range(cardinality(turn_rewards)::bigint)) as turn, unnest(turn_rewards) as earned
        from scored
        where turn_rewards is not null
    )
    group by rollout_id, turn
),

totals as (
    select
        rollout_id,
        case when bool_and(reward is not null or not applies) then sum(weight * reward) end as reward,
        '{' || string_agg('"' || part || '":' || coalesce(reward::varchar, 'null'), ',' order by part) || '}' as components
    from scored
    group by rollout_id
),

paid_by_turn as (
    select rollout_id, sum(reward) as reward
    from by_turn
    group by rollout_id
)

select totals.rollout_id, null::bigint as turn, totals.reward - coalesce(paid_by_turn.reward, 0) as reward, components
from totals
left join paid_by_turn on paid_by_turn.rollout_id = totals.rollout_id
union all
select rollout_id, turn, reward, null::varchar
from by_turn
