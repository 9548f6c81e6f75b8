-- Some test questions, for bench/spider_transformers.py. Ids are hashes, so their order is a shuffle.
select distinct task_id, json_get_str(input, 'db_id') as db_id, prompt, json_get_str(expected, 'gold_query') as gold_query
from tasks
where split = 'test'
order by task_id
limit 60
