-- One row, with one column per metric, over the rollouts of one RL step.
with signals as (
    select rollout_id, max(abs(advantage)) as signal
    from advantages
    group by rollout_id
),

scored as (
    select
        rollouts.group_id,
        rollouts.stop_reason,
        rollouts.sampled_tokens,
        rollouts.context_tokens,
        rewards.reward,
        max(signals.signal) over (partition by rollouts.group_id) > 0 as is_live
    from rollouts
    inner join rewards using (rollout_id)
    inner join signals using (rollout_id)
),

by_rollout as (
    select
        avg(reward) as "rollout/reward/mean",
        stddev(reward) as "rollout/reward/std",
        min(reward) as "rollout/reward/min",
        max(reward) as "rollout/reward/max",
        avg(reward) filter (where is_live) as "rollout/reward/valid_mean",
        avg((reward = 0)::double) as "rollout/reward/zero_frac",
        count(*) - count(reward) as "rollout/reward/missing",
        avg((stop_reason = 'completed')::double) as "rollout/completion_rate",
        avg((stop_reason in ('turn_token_limit', 'episode_token_limit', 'context_limit'))::double)
            as "rollout/truncation_rate",
        avg(sampled_tokens) as "training/action_tokens_mean",
        avg(context_tokens) as "training/obs_tokens_mean"
    from scored
),

by_group as (
    select
        count(*) filter (where not is_live) as "analysis/zero_adv_groups",
        count(*) filter (where not is_live and best = 0 and worst = 0) as "analysis/zero_adv_zero_reward",
        count(*) filter (where not is_live and (best <> 0 or worst <> 0)) as "analysis/zero_adv_nonzero_reward",
        avg((best is not null)::double) as "analysis/batch_completion_ratio",
        avg(coalesce(is_live, false)::double) as "analysis/batch_valid_ratio",
        var_pop(level) as "analysis/reward_variance_across_groups",
        avg(best - worst) as "analysis/mean_group_reward_spread"
    from (select bool_or(is_live) as is_live, avg(reward) as level, max(reward) as best, min(reward) as worst from scored group by group_id)
),

-- A whole episode's advantage counts once for each of its turns.
by_turn as (
    select
        avg(advantage) as "rollout/advantage/mean",
        stddev(advantage) as "rollout/advantage/std",
        min(advantage) as "rollout/advantage/min",
        max(advantage) as "rollout/advantage/max",
        count(*) filter (where advantage > 0) as "rollout/advantage/n_positive",
        count(*) filter (where advantage < 0) as "rollout/advantage/n_negative"
    from advantages
    inner join turns on turns.rollout_id = advantages.rollout_id and coalesce(advantages.turn = turns.turn, true)
)

select * from by_rollout cross join by_group cross join by_turn
