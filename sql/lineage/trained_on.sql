-- One row per rollout and update that went into the adapter $policy, through its parents and across forks.
with recursive placed as (
    -- Within a run, each policy descends from all that have a lower place.
    select run_id, policy_version, parent_version, case when phase = 'base' then -1 else step end as place
    from policies
),

line as (
    select max(run_id) as run_id, max(place) as place
    from placed
    where policy_version = $policy
    having require(count(*) > 0, 'no policy has that version; write it as in the table policies, such as desk/rl-0007')

    union all

    select parent.run_id, parent.place
    from line
    inner join placed as child on child.run_id = line.run_id
    inner join placed as parent on parent.policy_version = child.parent_version and parent.run_id <> child.run_id
)

select
    placed.policy_version as update_of,
    batches.step,
    batches.rollout_id,
    batches.reward_name,
    batches.reward_version,
    batches.method,
    batches.staleness
from line
inner join placed on placed.run_id = line.run_id and placed.place <= line.place
inner join batches on batches.run_id = placed.run_id and batches.step = placed.place
where batches.excluded_reason is null
order by batches.step, batches.rollout_id
