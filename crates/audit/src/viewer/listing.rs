//! A page of rollouts. What a person types is bound as a value, and only fixed words become SQL.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use rollbook_core::refuse;
use rollbook_journal::Journal;
use rollbook_query::{Rows, Snapshot};
use rollbook_store::Store;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{RunView, ask};

const PAGE_ROWS: usize = 50;
const MAX_PAGES: usize = 2000;
const MAX_SEARCH_BYTES: usize = 500;
const SORTS: [&str; 9] =
    ["step", "rollout_id", "task_id", "reward", "success", "turn_count", "sampled_tokens", "stop_reason", "split"];

/// Which rollouts to list. Each part that is set narrows the others.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Listing {
    /// With none, every run's.
    pub run: Option<String>,
    step: Option<i64>,
    /// With this, `step` is the first of several.
    last_step: Option<i64>,
    /// `train`, which an import's own rollouts count as, `val` or `test`.
    split: Option<String>,
    stop: Option<String>,
    group: Option<String>,
    verdict: Option<Verdict>,
    /// The name of one of the run's behaviours.
    behaviour: Option<String>,
    search: Option<String>,
    sort: Option<String>,
    ascending: bool,
    /// From 0.
    page: usize,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Passed,
    Failed,
    PaidFailure,
    Unevaluated,
    Unscored,
    Marked,
}

impl Listing {
    /// Gives the `rows` of its page, and the `total` that match. `runs` are those that it covers, and `files` has their tables.
    pub fn page(&self, store: &Store, files: Snapshot, runs: &[Arc<RunView>]) -> Result<Value> {
        let sort = self.sort.as_deref().unwrap_or(SORTS[0]);
        let search = self.search.as_deref().unwrap_or_default().trim().to_lowercase();
        if !SORTS.contains(&sort) {
            refuse!("rollouts can be sorted by {}", SORTS.join(", "));
        } else if self.page >= MAX_PAGES || search.len() > MAX_SEARCH_BYTES {
            refuse!(
                "a list has at most {MAX_PAGES} pages, and a search {MAX_SEARCH_BYTES} bytes; narrow it with a filter"
            );
        }
        let batches = Vec::from_iter(runs.iter().flat_map(|run| run.listed.batches.iter().cloned()));
        let Some(schema) = batches.first().map(RecordBatch::schema) else { return Ok(json!({"rows": [], "total": 0})) };
        let mut snapshot = files.with_table("listed", Rows { schema, batches });

        let mut params = json!(self);
        params["word"] = search.as_str().into();
        params["pattern"] = format!("%{}%", search.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_")).into();
        let mut conditions = self.conditions();
        let mut is_examples = false;
        if let Some(behaviour) = &self.behaviour {
            let ([run], Some(name)) = (runs, &self.run) else { refuse!("a behaviour belongs to one run; choose it") };
            let members = run.members(&Journal::find(store, name)?, behaviour)?;
            is_examples = !members.are_all;
            snapshot = snapshot.with_table("members", ids_as_table(&members.ids)?);
            conditions.push("listed.rollout_id in (select id from members)");
        }
        let (source, snippet) = if search.is_empty() {
            ("listed", "null")
        } else {
            let hits = ask(&snapshot, include_str!("../../../../sql/report/hits.sql"), params.clone())?;
            snapshot = snapshot.with_table("hits", hits);
            ("hits inner join listed on hits.id = listed.rollout_id", "snippet")
        };
        let matching = format!("from {source} where {}", conditions.join(" and "));
        let total: Vec<(u64,)> = ask(&snapshot, &format!("select count(*) {matching}"), params.clone())?.read()?;
        let order = format!("{sort} {} nulls last, rollout_id", if self.ascending { "asc" } else { "desc" });
        let offset = self.page * PAGE_ROWS;
        let sql = format!(
            "select listed.*, {snippet} as snippet {matching} order by {order} limit {PAGE_ROWS} offset {offset}"
        );
        let rows = ask(&snapshot, &sql, params)?.records()?;
        Ok(json!({"rows": rows, "total": total.first().map(|(count,)| count), "is_examples": is_examples}))
    }

    fn conditions(&self) -> Vec<&'static str> {
        let of_split =
            |split: &String| if split == "train" { "is_training" } else { "split = $split and not is_training" };
        let of_verdict = |verdict| match verdict {
            Verdict::Passed => "success = 1",
            Verdict::Failed => "success = 0",
            Verdict::PaidFailure => "is_overpaid",
            Verdict::Unevaluated => "success is null",
            Verdict::Unscored => "reward is null",
            Verdict::Marked => {
                "listed.rollout_id in (select rollout_id from marks group by rollout_id
                    having last_value(is_right is not null order by number))"
            }
        };
        let conditions = [
            Some("true"),
            self.step.map(|_| "step between $step and coalesce($last_step, $step)"),
            self.last_step.map(|_| "step <= $last_step"),
            self.split.as_ref().map(of_split),
            self.stop.as_ref().map(|_| "stop_reason = $stop"),
            self.group.as_ref().map(|_| "group_id = $group"),
            self.verdict.map(of_verdict),
        ];
        conditions.into_iter().flatten().collect()
    }
}

fn ids_as_table(ids: &[String]) -> Result<Rows> {
    let batch = RecordBatch::try_from_iter([("id", Arc::new(StringArray::from_iter_values(ids)) as ArrayRef)])?;
    Ok(Rows::of_batch(batch))
}
