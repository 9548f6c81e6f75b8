-- One row, with one column per metric, over one policy's rollouts on a held-out split.
-- Each name is stored after `val/` or `test/`. Success comes from the evaluation, never the reward.
with scored as (
    select
        rollouts.task_id,
        rollouts.stop_reason,
        max(rewards.reward) filter (where rewards.kind = 'training') as reward,
        max(rewards.reward) filter (where rewards.kind = 'evaluation') as evaluation
    from rollouts
    inner join rewards using (rollout_id)
    group by rollouts.rollout_id, rollouts.task_id, rollouts.stop_reason
),

by_task as (
    select
        avg((evaluation >= 1 - 1e-6)::double) as success,
        count(evaluation) as evaluated,
        count(reward) as rewarded,
        avg(reward) as level,
        stddev(reward) as spread,
        min(reward) as worst,
        max(reward) as best,
        count(*) filter (where reward >= 1 - 1e-6) as full_rewards
    from scored
    group by task_id
),

overall as (
    select
        avg(success) as rate,
        var_pop(success) as variance,
        count(success) as task_count,
        sum(evaluated) as rollout_count
    from by_task
),

-- Rollouts of one task are not independent, so the interval is clustered by task: it counts as many
-- trials as would give the observed variance. With one rollout per task, that is the number of tasks.
trials as (
    select
        rate,
        task_count,
        case
            when variance > 1e-12 then least(task_count * rate * (1 - rate) / variance, rollout_count)
            else task_count
        end as trial_count
    from overall
),

success as (
    select
        rate as "success_rate",
        wilson_low(rate * trial_count, trial_count) as "success_rate_low",
        wilson_high(rate * trial_count, trial_count) as "success_rate_high",
        task_count as "num_tasks"
    from trials
),

by_rollout as (
    select
        count(*) - count(evaluation) as "unscored_rollouts",
        avg((stop_reason = 'completed')::double) as "completion_rate",
        avg((stop_reason in ('turn_token_limit', 'episode_token_limit', 'context_limit'))::double)
            as "truncation_rate",
        avg(reward) as "reward/mean",
        stddev(reward) as "reward/std",
        min(reward) as "reward/min",
        max(reward) as "reward/max",
        avg((reward = 0)::double) as "reward/zero_frac"
    from scored
),

-- Null, and so not stored, where k exceeds the rollouts per task.
pass_rates as (
    select
        avg(worst) as "reward/min_within_groups",
        avg(level) as "reward/mean_within_groups",
        avg(best) as "reward/max_within_groups",
        avg(spread) as "reward/std_within_groups",
        avg(rewarded) as "reward/rollouts_per_prompt",
        count(*) as "reward/num_prompts",
        1.0 as "reward/success_threshold",
        sum(full_rewards) as "reward/succeeded_rollouts",
        sum(rewarded - full_rewards) as "reward/failed_rollouts",
        avg(pass_at_k(rewarded, full_rewards, 1)) as "reward/pass_at_1",
        avg(pass_at_k(rewarded, full_rewards, 2)) as "reward/pass_at_2",
        avg(pass_at_k(rewarded, full_rewards, 4)) as "reward/pass_at_4",
        avg(pass_at_k(rewarded, full_rewards, 8)) as "reward/pass_at_8",
        avg(pass_at_k(rewarded, full_rewards, 16)) as "reward/pass_at_16",
        avg(pass_at_k(rewarded, full_rewards, 32)) as "reward/pass_at_32",
        avg(pass_power_k(rewarded, full_rewards, 1)) as "reward/pass_power_1",
        avg(pass_power_k(rewarded, full_rewards, 2)) as "reward/pass_power_2",
        avg(pass_power_k(rewarded, full_rewards, 4)) as "reward/pass_power_4",
        avg(pass_power_k(rewarded, full_rewards, 8)) as "reward/pass_power_8",
        avg(pass_power_k(rewarded, full_rewards, 16)) as "reward/pass_power_16",
        avg(pass_power_k(rewarded, full_rewards, 32)) as "reward/pass_power_32"
    from by_task
)

select * from success cross join by_rollout cross join pass_rates
