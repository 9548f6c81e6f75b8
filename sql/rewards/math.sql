-- One row per rollout: 1 if the number in its last \boxed{}, or else after its last ####, is the expected one.
-- The expected answer may be a whole solution with either mark. If it is no number, there is no reward.
with answers as (
    select rollouts.rollout_id, rollouts.final_text, coalesce(json_get_str(tasks.expected), tasks.expected) as solution
    from rollouts
    inner join tasks using (run_id, task_id)
)

select
    rollout_id,
    numeric_match(
        coalesce(boxed(final_text), after_hashes(final_text)),
        coalesce(boxed(solution), after_hashes(solution), solution)
    ) as reward
from answers
