-- One row, with one column per metric, over the turns of some rollouts. Each name is stored after `rollout/`, `val/` or `test/`.
with by_rollout as (
    select
        avg(turn_count) as "turns/mean",
        min(turn_count) as "turns/min",
        max(turn_count) as "turns/max",
        count(distinct group_id)::double as group_count
    from rollouts
),

-- A turn's prompt is all that precedes it on its branch.
branches as (
    select *, count(*) over so_far - count(parent_turn) over so_far as branch
    from turns
    window so_far as (partition by rollout_id order by turn)
),

lengths as (
    select
        cardinality(sampled_ids)::bigint as response,
        sum(cardinality(context_ids) + cardinality(sampled_ids)) over (partition by rollout_id, branch order by turn)
            - cardinality(sampled_ids) as prompt
    from branches
),

by_turn as (
    select
        avg(response) as "tokens/response_mean",
        stddev(response) as "tokens/response_std",
        min(response) as "tokens/response_min",
        max(response) as "tokens/response_max",
        avg(prompt) as "tokens/prompt_mean"
    from lengths
),

by_token as (
    select
        avg(nullif(logprob, 0)) as "logprob/nz_mean",
        stddev(nullif(logprob, 0)) as "logprob/nz_std",
        min(nullif(logprob, 0)) as "logprob/nz_min",
        max(nullif(logprob, 0)) as "logprob/nz_max",
        sum((logprob = 0)::double) as "logprob/zero_count",
        avg((logprob = 0)::double) as "logprob/zero_frac"
    from (select unnest(logprobs) as logprob from turns)
)

select by_rollout.* except (group_count), by_turn.*, by_token.*, "logprob/zero_count" / group_count as "logprob/zero_per_group"
from by_rollout
cross join by_turn
cross join by_token
