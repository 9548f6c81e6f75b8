-- One row per rollout: reward - group mean, scaled up by the share of the step's rewards that are 0.
-- Groups of one are not counted.
with counts as (
    select count(*)::double as rewarded, count(*) filter (where reward <> 0) as nonzero
    from centred_rewards
    where group_size > 1
)

select rollout_id, deviation * rewarded / greatest(nonzero, 1) as advantage
from centred_rewards
cross join counts
