-- One row per adapter that learned from the rollout $rollout, or from a rollout that called the tool $tool:
-- in its own update, or through its parents.
-- rollbook: params = { rollout = "", tool = "" }
with recursive placed as (
    select run_id, policy_version, parent_version, case when phase = 'base' then -1 else step end as place
    from policies
    cross join (select count(*) as found from rollouts where rollout_id = $rollout) as named
    where require($rollout <> '' or $tool <> '', 'pass --param rollout=ID or --param tool=NAME')
        and require($rollout = '' or named.found > 0, 'no rollout has that id')
),

updates as (
    select run_id, step, count(*) as rollouts
    from batches
    where excluded_reason is null and rollout_id in (
        select $rollout union select rollout_id from tool_calls where name = $tool
    )
    group by run_id, step
),

-- Each run, from the place on at which its policies have learned from it.
reached as (
    select run_id, min(step) as place from updates group by run_id

    union all

    select child.run_id, child.place
    from reached
    inner join placed as parent on parent.run_id = reached.run_id and parent.place >= reached.place
    inner join placed as child on child.parent_version = parent.policy_version and child.run_id <> parent.run_id
)

select placed.policy_version, coalesce(updates.rollouts, 0) as rollouts_in_own_update
from placed
inner join (select run_id, min(place) as place from reached group by run_id) as earliest
    on earliest.run_id = placed.run_id and placed.place >= earliest.place
left join updates on updates.run_id = placed.run_id and updates.step = placed.place
order by placed.run_id, placed.place
