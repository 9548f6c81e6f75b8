-- One row per rollout whose trainer logged its advantage, unless another reward than the logged one is being diagnosed.
select rollout_id, advantage
from advantages
where method = 'imported' and advantage is not null
    and (select count(*) from rewards where kind = 'training' and reward_name <> 'imported') = 0
