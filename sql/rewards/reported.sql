-- One row per rollout, or per turn: the reward that an outside agent reported, with its metrics as components.
-- An agent that a budget cut off before it could report gets $unfinished. Any other that reported none has no reward.
-- rollbook: params.unfinished = 0.0
with reports as (
    select rollout_id, stop_reason, agent_report, json_length(agent_report, 'rewards')::bigint as parts
    from rollouts
),

parts as (
    select *, unnest(range(coalesce(parts, 1))) as part
    from reports
)

select
    rollout_id,
    case when parts > 1 then part end as turn,
    coalesce(
        json_get_float(json_get_json(agent_report, 'rewards'), part),
        case when stop_reason <> 'completed' then $unfinished end
    ) as reward,
    json_get_json(agent_report, 'metrics') as components
from parts
