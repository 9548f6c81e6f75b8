-- One row per rollout: the weighted sum of each component's own GRPO advantage, whitened over the step's tokens.
-- $weights names the components, and `reward` is the whole. If it names none, each weighs 1.
-- A rollout that lacks one of them has no advantage.
-- rollbook: params.weights = {}
with named as (
    select
        rollout_id,
        group_id,
        tokens,
        reward,
        components,
        unnest(json_object_keys(case when $weights <> '{}' then $weights else coalesce(components, '{"reward":1}') end)) as name
    from centred_rewards
),

parts as (
    select
        *,
        coalesce(json_get_float($weights, name), 1) as weight,
        case when name = 'reward' then reward else json_get_float(components, name) end as part
    from named
),

complete as (
    select *
    from (
        select
            *,
            count(*) over (partition by rollout_id) - count(part) over (partition by rollout_id) as lacking,
            count(part) over (partition by name) as known
        from parts
    )
    where case when require(known > 0, 'no reward has the component `' || name || '`') then lacking = 0 end
),

centred as (
    select
        rollout_id,
        group_id,
        tokens,
        name,
        weight,
        count(*) over peers as peer_count,
        case
            when max(part) over peers - min(part) over peers <= 2e-15 * max(abs(part)) over peers then 0.0
            else part - avg(part) over peers
        end as gap
    from complete
    window peers as (partition by group_id, name)
),

summed as (
    -- A group of one has no part in the step's statistics.
    select rollout_id, max(case when peer_count > 1 then tokens else 0 end) as counted, sum(weight * gap / (spread + 1e-6)) as total
    from (
        select *, sqrt(sum(gap * gap) over (partition by group_id, name) / greatest(peer_count - 1, 1)) as spread
        from centred
    )
    group by rollout_id
),

whitened as (
    select *, total - sum(counted * total) over () / greatest(sum(counted) over (), 1) as signal
    from summed
)

select
    rollout_id,
    case
        when counted = 0 then 0.0
        else signal / sqrt(sum(counted * signal * signal) over () / greatest(sum(counted) over () - 1, 1) + 1e-8)
    end as advantage
from whitened
