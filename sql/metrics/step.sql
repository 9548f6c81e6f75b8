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
        rollouts.turn_count,
        rewards.reward,
        max(signals.signal) over (partition by rollouts.group_id) > 0 as is_live
    from rollouts
    inner join rewards using (rollout_id)
    inner join signals using (rollout_id)
),

by_rollout as (
    select
        avg(reward) as "rollout/reward/mean",
        avg(reward) filter (where is_live) as "rollout/reward/valid_mean",
        avg((reward = 0)::double) as "rollout/reward/zero_frac",
        count(*) - count(reward) as "rollout/reward/missing",
        avg(turn_count) as "rollout/turns/mean",
        avg((stop_reason = 'completed')::double) as "rollout/completion_rate",
        avg((stop_reason in ('turn_token_limit', 'episode_token_limit', 'context_limit'))::double)
            as "rollout/truncation_rate",
        count(distinct case when not is_live then group_id end) as "analysis/zero_adv_groups"
    from scored
),

by_turn as (
    select
        avg(cardinality(sampled_ids)) as "rollout/tokens/response_mean",
        max(cardinality(sampled_ids)) as "rollout/tokens/response_max"
    from turns
)

select * from by_rollout cross join by_turn
