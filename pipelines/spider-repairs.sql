-- One row per run and policy, on the test split: what became of episodes whose first call failed, and success
-- without the questions whose gold answer is empty, zero or null.
with episodes as (
    select
        rollouts.rollout_id,
        bool_or(turn = 0 and status <> 'ok') and not bool_or(turn = 0 and status = 'ok') as failed_first,
        bool_or(turn > 0) as tried_again,
        bool_or(turn > 0 and status = 'ok') as then_ran
    from rollouts
    left join tool_calls on tool_calls.rollout_id = rollouts.rollout_id
    group by rollouts.rollout_id
),

graded as (
    select
        rollouts.policy_version,
        episodes.*,
        reward as success,
        regexp_like(json_get_json(expected, 'rows'), '^(\[|\]|,|null|0(\.0)?)*$') as is_trivial
    from rollouts
    inner join episodes on episodes.rollout_id = rollouts.rollout_id
    inner join rewards on rewards.rollout_id = rollouts.rollout_id
    inner join tasks on tasks.run_id = rollouts.run_id and tasks.task_id = rollouts.task_id
    where rollouts.split = 'test' and kind = 'evaluation'
)

select
    policy_version,
    count(*) as episodes,
    round(avg(success), 3) as success,
    count(*) filter (where not is_trivial) as episodes_not_trivial,
    round(avg(success) filter (where not is_trivial), 3) as success_not_trivial,
    count(*) filter (where failed_first) as failed_first,
    count(*) filter (where failed_first and tried_again) as tried_again,
    count(*) filter (where failed_first and then_ran) as then_ran,
    count(*) filter (where failed_first and success = 1) as then_right
from graded
group by policy_version
order by policy_version
