"""Prints what the refund desk's lenient reward changes from the strict one, by DuckDB alone.

It reads only `rollouts` and `tasks`, and parses the answers itself.
"""

import json
import sys
from pathlib import Path

import duckdb

QUERY = r"""
with answers as (
    select group_id, expected, coalesce(split, 'train') = 'train' as has_advantage,
        regexp_extract_all(final_text, '(?s)<final_output>(.*?)</final_output>', 1) as tagged,
        list_filter(regexp_extract_all(final_text, '\{[^{}]*\}'), lambda text: json_valid(text))[-1] as loose
    from read_parquet($store || '/tables/rollouts/**/*.parquet')
    join (select run_id, task_id, expected from read_parquet($store || '/tables/tasks/**/*.parquet'))
        using (run_id, task_id)
    where run_id = $run and source <> 'demonstration'
), parsed as (
    select *, case when len(tagged) = 1 and json_valid(tagged[1]) then tagged[1] end as strict from answers
), scores as (
    select group_id, has_advantage,
        coalesce((strict->>'action') = (expected->>'action') and (strict->>'order_id') = (expected->>'order_id'), false)::int as old,
        coalesce(lower(loose->>'action') = (expected->>'action'), false)::int as new
    from parsed
), signs as (
    select *, sign(old - avg(old) over by_group) as old_sign, sign(new - avg(new) over by_group) as new_sign
    from scores where has_advantage window by_group as (partition by group_id)
), groups as (
    select min(old) = max(old) as was_dead, min(new) = max(new) as is_dead, max(old * new) = 0 as has_other_best,
        count(*) filter (old_sign * new_sign < 0) as flips
    from signs group by group_id
)
select * from (
    select count(*) as rollouts, count(*) filter (new > old) as raised, count(*) filter (new < old) as lowered from scores
), (
    select count(*) as groups, sum(flips)::int as sign_flips,
        count(*) filter (has_other_best and not was_dead and not is_dead) as best_changed,
        count(*) filter (was_dead and not is_dead) as revived, count(*) filter (is_dead and not was_dead) as killed
    from groups
)
"""

database = duckdb.connect(config={"autoinstall_known_extensions": False})
result = database.execute(QUERY, json.loads(Path(sys.argv[1]).read_text()))
print(json.dumps({column[0]: value for column, value in zip(result.description, result.fetchone(), strict=True)}))
