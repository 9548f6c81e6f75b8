-- One row for each of the `compared` rollouts that move most: by their advantage, and then by their score, in units of a tie.
with measured as (
    select
        *,
        round(abs(coalesce(new_advantage, 0) - coalesce(old_advantage, 0)) / $tie) as advantage_moves,
        round(abs(coalesce(new_reward - old_reward, 0)) / $tie) as reward_moves
    from compared
)

select rollout_id, task_id, old_reward, new_reward, old_advantage, new_advantage, advantage_moves, reward_moves
from measured
where advantage_moves > 0 or reward_moves > 0
order by advantage_moves desc, reward_moves desc, place
limit $count
