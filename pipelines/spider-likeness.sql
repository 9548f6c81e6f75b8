-- One row per rollout: how much its last query is like the gold one, from 0 to 1. It ranks the rollouts of a question
-- that none of them solves. A right query earns 1, however it is written, and giving up after an error earns 0.
-- Do not pay for a query merely because it runs: the policy then learns to write trivial ones.
-- rollbook: params.share_if_it_fails = 0.8
with last_calls as (
    select
        rollout_id,
        last_value(json_get_str(arguments, 'query') order by turn, call_index) as query,
        last_value(result order by turn, call_index) as result,
        last_value(status order by turn, call_index) as status
    from tool_calls
    where status <> 'unanswered'
    group by rollout_id
),

queries as (
    select
        rollouts.rollout_id,
        stop_reason in ('completed', 'turn_limit') and final_text is null and query is not null as ends_on_a_query,
        rows_match(result, expected) as is_right,
        status = 'ok' as runs,
        unnest([query, json_get_str(expected, 'gold_query')]) as text
    from rollouts
    inner join tasks on tasks.task_id = rollouts.task_id
    left join last_calls on last_calls.rollout_id = rollouts.rollout_id
),

-- Aliases, punctuation and the words that every query has say nothing.
words as (
    select
        *,
        unnest(array_distinct(string_to_array(regexp_replace(
            lower(coalesce(text, '')), '\bas\s+\w+|\b[a-z_]\w*\.|\b(select|from|asc|inner|[a-z]\d?)\b|[^\w<>=*]', ' ', 'g'
        ), ' '))) as word
    from queries
),

-- The words that both have, over those that either has.
compared as (
    select rollout_id, ends_on_a_query, is_right, runs, count(*)::double / count(distinct word) - 1 as overlap
    from words
    where word <> ''
    group by rollout_id, ends_on_a_query, is_right, runs
)

select
    rollout_id,
    case
        when not ends_on_a_query then 0
        when is_right then 1
        when runs then overlap
        else $share_if_it_fails * overlap
    end as reward
from compared
