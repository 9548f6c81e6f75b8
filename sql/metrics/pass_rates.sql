-- One row per run, reward and k, over the groups with at least k scored rollouts. pass^k is the chance
-- that all of k tries at a task succeed, and pass@k that one does. A reward of 1 is a success.
-- A group is dead if its rewards are all the same, so that it teaches nothing.
with by_group as (
    select
        rollouts.run_id,
        current_rewards.reward_name,
        current_rewards.kind,
        count(reward) as tries,
        count(*) filter (where reward >= 1 - 1e-6) as successes,
        min(reward) = max(reward) as is_dead
    from rollouts
    inner join current_rewards using (rollout_id)
    group by rollouts.run_id, current_rewards.reward_name, current_rewards.kind, rollouts.group_id
),

sizes as (
    select unnest([1, 2, 3, 4, 8, 16, 32]) as k
)

select
    run_id,
    reward_name,
    k,
    round(avg(pass_power_k(tries, successes, k)), 3) as pass_power_k,
    round(avg(pass_at_k(tries, successes, k)), 3) as pass_at_k,
    count(*) filter (where is_dead) as dead_groups,
    count(*) as groups,
    kind
from by_group
inner join sizes on k <= tries
group by run_id, reward_name, kind, k
order by run_id, reward_name, kind, k
