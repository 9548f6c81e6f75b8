-- One row per rollout: 1 if the reply names the right team, and no other.
select
    rollout_id,
    array_intersect(
        string_to_array(regexp_replace(lower(final_text), '[^a-z]+', ' ', 'g'), ' '), ['billing', 'shipping', 'repairs', 'sales']
    ) = [json_get_str(expected)] as reward
from rollouts
inner join tasks using (run_id, task_id)
