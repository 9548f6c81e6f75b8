-- One row per group of training or imported rollouts. The latest third of the steps, and at most ten, are late.
with means as (
    select
        run_id,
        group_id,
        task_id,
        family,
        step,
        count(*) as size,
        avg(reward) as reward,
        avg(scaled_reward) as scaled_reward,
        avg((reward is null)::double) as unscored,
        avg(success) as success,
        case when count(reward) > 1 then (max(reward) - min(reward) < 1e-9)::double end as dead,
        avg(is_overpaid::double) as overpaid,
        -- Some failure is paid more than some success.
        (max(reward) filter (where success = 0) > min(reward) filter (where success = 1) + 1e-9)::double as inverted,
        avg((stop_reason in ('completed', 'unknown'))::double) as completed,
        avg((stop_reason in ('turn_token_limit', 'episode_token_limit', 'context_limit'))::double) as truncated,
        avg((stop_reason = 'turn_limit')::double) as out_of_turns,
        avg((stop_reason in ('sampler_error', 'environment_error', 'agent_error', 'replay_miss'))::double) as failed,
        avg(success) filter (where stop_reason in ('completed', 'unknown')) as success_if_completed,
        case when count(*) > 1 then (coalesce(min(final_text) = max(final_text), false) and min(turn_count) = max(turn_count))::double end as alike,
        min(rollout_id) as first_rollout
    from graded_rollouts
    where is_training
    group by run_id, group_id, task_id, family, step
)

select
    *,
    max(step) over whole - min(step) over whole + 1 as steps,
    step >= max(step) over whole - least((max(step) over whole - min(step) over whole) / 3, 9) as is_late
from means
window whole as (partition by run_id)
