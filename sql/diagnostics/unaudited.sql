-- Rollouts have rewards and no evaluation, so no rule can tell whether the reward lies.
select
    'note' as severity,
    min(step) as step,
    'No evaluation has scored the ' || count(*) || ' rollouts that have a reward, so the reward has not been audited.' as summary,
    'Run `rollbook diagnose PIPELINE` with diagnose.audit on; for an import, `rollbook rescore --evaluation NAME`.' as advice,
    [min(rollout_id)] as examples
from graded_rollouts
where is_training and reward is not null
having count(*) > 0 and count(success) = 0
