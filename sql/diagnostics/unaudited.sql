-- Rollouts have rewards and no evaluation, so no rule can tell whether the reward lies.
select
    'note' as severity,
    min(step) as step,
    'No evaluation has scored the ' || count(*) || ' rollouts that have a reward, so the reward has not been audited.' as summary,
    'Score them with `rollbook rescore --evaluation NAME`, or have a judge read a sample with `rollbook diagnose --run NAME --judge FILE`. '
        || 'In a pipeline, turn diagnose.audit on.' as advice,
    [min(rollout_id)] as examples
from graded_rollouts
where is_training and reward is not null
having count(*) > 0 and count(success) = 0
