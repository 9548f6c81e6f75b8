//! The shipped SQL, on small stores.

#![allow(clippy::unwrap_used)]

mod advantages;
mod curricula;
mod dialect;
mod large;
mod stages;
#[path = "../../../../tests/support.rs"]
mod support;

use std::path::Path;

use rollbook_core::{Episode, Message, Role, StopReason};
use rollbook_query::{Script, ScriptKind, Snapshot};
use rollbook_store::rows::{RewardKind, RewardRow, RolloutRow, Source};
use rollbook_store::{Draft, Log, Row, Store};

struct Shelf {
    folder: tempfile::TempDir,
    store: Store,
}

impl Shelf {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { store: Store::create(folder.path()).unwrap(), folder }
    }

    fn add<R: Row>(&self, rows: &[R]) -> &Self {
        let mut log = Log::open(&self.store, "run").unwrap();
        let mut draft = Draft::new(format!("part-{}", log.commits().len()), None, &()).unwrap();
        draft.add_rows(rows).unwrap();
        log.commit(&draft).unwrap();
        self
    }

    fn snapshot(&self) -> Snapshot {
        let log = Log::open(&self.store, "run").unwrap();
        Snapshot::for_stage(&self.store, log.commits().iter().flat_map(|commit| commit.files.clone()).collect())
    }
}

/// Every rollout attempts the same task, so only its group can keep it apart from others.
fn rollout(id: usize, group: &str, stop_reason: StopReason, text: &str) -> RolloutRow {
    let episode = Episode { stop_reason, ..Episode::new(vec![Message::new(Role::Assistant, text)]) };
    RolloutRow::new("run", ["task".into(), group.into(), id.to_string()], Source::Sampled, &episode)
}

fn reward(id: usize, kind: RewardKind, reward: Option<f64>) -> RewardRow {
    let reward_name = format!("{kind:?}");
    let reward_version = "1".to_owned();
    RewardRow {
        run_id: "run".into(),
        rollout_id: id.to_string(),
        reward_name,
        reward_version,
        kind,
        reward,
        missing_reason: None,
        turn_rewards: None,
        components: None,
    }
}

fn built_in(kind: ScriptKind, name: &str) -> Script {
    Script::find(kind, name, Path::new("")).unwrap()
}

fn script(text: &str) -> Script {
    Script::new("mine.sql", text)
}

fn with_params(script: Script, params: serde_json::Value) -> Script {
    Script { params: serde_json::from_value(params).unwrap(), ..script }
}
