-- One row per task, as its latest correction has it. Queries see this as `tasks`. Only training tasks can be corrected.
with forms as (
    select run_id, task_id, split, family, system, prompt, input, expected, content_hash, 0 as number from tasks
    union all
    select run_id, task_id, 'train' as split, family, system, prompt, input, expected, content_hash, number from corrections
)

select * exclude (number, place)
from (select *, row_number() over (partition by run_id, task_id order by number desc) as place from forms)
where place = 1
