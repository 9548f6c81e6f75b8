-- One row per rollout: the dense reward at step 0, moving evenly to the strict one at step $steps.
-- A rollout with no step gets the strict one.
-- rollbook: params = { tag = "final_output", steps = 20 }
with parts as (
    select
        rollouts.rollout_id,
        field_match(tagged(rollouts.final_text, $tag), tasks.expected) as dense,
        case when rollouts.step < $steps then 1 - rollouts.step::double / $steps else 0 end as dense_weight
    from rollouts
    inner join tasks using (run_id, task_id)
)

select *, case when dense = 1 then 1 else dense_weight * dense end as reward
from parts
