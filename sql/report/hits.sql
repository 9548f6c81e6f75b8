-- One row per rollout that has $word, which is in lower case, with the text around it. $pattern finds it in any case.
-- System messages are left out, since most rollouts share one.
with texts as (
    select rollout_id, content as text from messages where role <> 'system' and content ilike $pattern
    union all
    select rollout_id, reasoning from messages where reasoning ilike $pattern
    union all
    select rollout_id, concat(name, ' ', arguments) from tool_calls where name ilike $pattern or arguments ilike $pattern
    union all
    select rollout_id, concat(task_id, ' ', rollout_id) from listed where task_id ilike $pattern or rollout_id ilike $pattern
)

select rollout_id as id, min(substr(text, greatest(strpos(lower(text), $word) - 40, 1), 100 + length($word))) as snippet
from texts
group by rollout_id
