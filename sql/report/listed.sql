-- One row per rollout, with what a list shows of it. The viewer keeps these in memory.
select
    run_id,
    rollout_id,
    group_id,
    task_id,
    split,
    step,
    coalesce(is_training, false) as is_training,
    stop_reason,
    turn_count,
    sampled_tokens,
    reward,
    success,
    is_overpaid,
    left(final_text, 100) as preview
from graded_rollouts
