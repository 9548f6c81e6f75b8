-- One row per reward whose version is, of its name and kind, the newest to its run.
-- What a fork has scored of its parent's rollouts is current in neither run. A rollout's id begins with its own run.
select rewards.*
from rewards
left semi join (
    select run_id, reward_name, last_value(reward_version order by ordinal) as reward_version
    from reward_versions
    group by run_id, reward_name, kind
) as newest
    on rewards.run_id = newest.run_id
    and rewards.reward_name = newest.reward_name
    and rewards.reward_version = newest.reward_version
where starts_with(rewards.rollout_id, rewards.run_id || '/') or strpos(rewards.rollout_id, '/') = 0
