-- Entropy and truncation rise together while each update rests on a few groups: noise is driving the policy apart.
-- rollbook: params = { entropy = 1.5, truncated = 0.1, groups = 4.0, z = 3.0 }
with course as (
    select
        shift(array_agg(truncated), array_agg(task_id), array_agg(step), 1) as rise,
        array_agg(first_rollout order by truncated desc, step desc, group_id) as examples
    from graded_groups
),

batches_before as (
    select count(*) filter (where dead = 0)::double / count(distinct step) as live_groups
    from course
    cross join graded_groups
    where step <= rise['step']
),

-- Entropy usually climbs for some steps before replies run on, so its start is taken from the first half of those.
entropy as (
    select
        avg(value) filter (where step <= (first_step + rise['step']) / 2) as before,
        avg(value) filter (where step >= rise['step']) as after
    from (select step, value, min(step) over () as first_step from metrics where phase = 'rl' and name = 'training/entropy')
    cross join course
)

select
    rise['step'] as step,
    'Entropy rose from ' || round(before, 2) || ' to ' || round(after, 2) || ', and rollouts that ran out of tokens from '
        || round(100 * rise['before'])::bigint || '% to ' || round(100 * rise['after'])::bigint || '%, on updates from '
        || round(live_groups, 1) || ' live groups each.' as summary,
    'Fork from before it with rollout.live_groups = 8 or more, and a lower train.learning_rate. A larger token budget will not help.' as advice,
    examples,
    before as entropy_before,
    after as entropy_after,
    rise['before'] as truncated_before,
    rise['after'] as truncated_after,
    live_groups
from course
cross join batches_before
cross join entropy
where rise['z'] > $z and rise['after'] - rise['before'] > $truncated and after > $entropy * before and live_groups < $groups
