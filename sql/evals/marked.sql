-- One row per rollout: 1 if a person marked it right, 0 if wrong, and otherwise null.
-- `rescore` fills the two lists from the table `marks`, so a further mark makes another version.
-- rollbook: params.right = [""]
-- rollbook: params.wrong = [""]
select
    rollout_id,
    case when array_has($right, rollout_id) then 1.0 when array_has($wrong, rollout_id) then 0.0 end as reward
from rollouts
