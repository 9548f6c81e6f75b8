//! However a run is interrupted, repeated or raced, it ends with the store of an unbroken one.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use object_store::ObjectStore;
use object_store::memory::InMemory;
use rollbook_core::{Rng, fingerprint, sha256};
use rollbook_pipeline::{Pipeline, Progress, Run, Stage, Stop};
use rollbook_store::rows::{MetricRow, RolloutRow, ToolCallRow};
use rollbook_store::{Log, Row, Store};
use serde_json::{Value, json};

use crate::crossing::{Crossing, STEP};
use crate::faulty::{Fault, Faulty};
use crate::folder::{STORE, assert_says, committed_files, finish};

/// A hash of each committed file, without its timings. All must be published.
pub(crate) fn content(store: &Store) -> BTreeMap<String, String> {
    fn untimed<R: Row>(store: &Store, file: &rollbook_store::File) -> String {
        let rows = store.rows::<R>(std::slice::from_ref(file)).unwrap().into_iter().map(|row| json!(row));
        let mut rows = Vec::from_iter(rows.filter(|row| !row["name"].to_string().contains("timing_s/")));
        rows.iter_mut().for_each(|row| row["seconds"] = Value::Null);
        fingerprint(rows.into())
    }
    let hashes = committed_files(store).into_iter().map(|file| {
        assert_eq!(store.locate(&[&file]).unwrap(), [&file.path], "it is not published");
        let hash = match file.table() {
            Some(RolloutRow::TABLE) => untimed::<RolloutRow>(store, &file),
            Some(ToolCallRow::TABLE) => untimed::<ToolCallRow>(store, &file),
            Some(MetricRow::TABLE) => untimed::<MetricRow>(store, &file),
            _ => sha256(&store.read(&file).unwrap()),
        };
        // A version's text is stored with its first scores, whichever those are.
        (if file.table() == Some("reward_versions") { format!("the version {hash}") } else { file.path }, hash)
    });
    hashes.collect()
}

impl Crossing {
    pub(crate) fn content(&self, store: &str) -> BTreeMap<String, String> {
        content(&Store::open(Path::new(&self.store(store))).unwrap())
    }

    /// The content of a run that nothing disturbs.
    pub(crate) fn unbroken(&self, flags: &str) -> BTreeMap<String, String> {
        self.stages("run", &format!("--store {} {flags}", self.store("unbroken")));
        let content = self.content("unbroken");
        assert!(content.contains_key("policies/crossing/rl-0003/optimizer.safetensors"), "{content:?}");
        content
    }
}

#[test]
fn single_stages_racing_runs_and_a_repeated_run_change_nothing() {
    let crossing = Crossing::quick();
    let unbroken = crossing.unbroken("");
    crossing.stages(&format!("prepare sft {STEP} {STEP} {STEP} eval diagnose"), "");
    assert_eq!(crossing.content(STORE), unbroken);
    assert!(crossing.stages("run", "").is_empty() && crossing.content(STORE) == unbroken);

    let run = format!("run crossing.toml --store {}", crossing.store("raced"));
    for (mut racer, log) in ["a", "b"].map(|log| (crossing.start(&run, log), log)) {
        assert_eq!(racer.exit_code(), Some(0), "{}", crossing.read(log));
    }
    assert_eq!(crossing.content("raced"), unbroken);
}

fn survive_kills(wanted: usize) {
    let crossing = Crossing::quick();
    let flags = "--set optimizer.keep_last=1";
    let started = Instant::now();
    let unbroken = crossing.unbroken(flags);
    let mut rng = Rng::new(0, "kills");
    let mut kills = 0;
    let span = started.elapsed() / 6;
    for name in (0..).map(|round| format!("killed-{round}")) {
        let store = crossing.store(&name);
        let mut log = Log::open(&Store::create(Path::new(&store)).unwrap(), "crossing").unwrap();
        let mut idle = 0;
        loop {
            let before = log.commits().len();
            let mut child = crossing.start(&format!("run crossing.toml --store {store} {flags}"), "log");
            // The span grows while nothing gets committed, so that a slow machine still finishes.
            std::thread::sleep(span.mul_f64(rng.uniform() * 1.3f64.powi(idle)) + Duration::from_millis(5));
            child.0.kill().unwrap();
            if let Some(code) = child.exit_code() {
                assert_eq!(code, 0, "{}", crossing.read("log"));
                break;
            }
            log.refresh().unwrap();
            kills += 1;
            idle = if log.commits().len() > before { 0 } else { idle + 1 };
        }
        assert_eq!(crossing.content(&name), unbroken, "after {kills} kills");
        if kills >= wanted {
            return;
        }
    }
}

#[test]
fn a_run_survives_being_killed() {
    survive_kills(5);
}

#[test]
#[ignore = "takes a minute or more"]
fn runs_survive_a_hundred_kills_at_random_moments() {
    survive_kills(100);
}

pub(crate) struct Silent;

impl Progress for Silent {
    fn advance(&self, _: &str, _: u64, _: u64) {}

    fn note(&self, _: &str) {}
}

/// Each stage of a two-step run is tried from the state before it, once for each of its writes and each way of failing.
/// It is then called again, and must leave what it leaves unbroken.
#[test]
#[ignore = "takes several minutes"]
fn every_write_of_a_run_can_fail_or_lose_its_reply() {
    let crossing = Crossing::quick();
    crossing
        .edit("crossing.toml", |text| text.replace("demonstrations.jsonl\"", "demonstrations.jsonl\"\nbatch_size = 1"));
    let overrides = ["train.steps=2", "optimizer.keep_last=1", "seed=3"].map(String::from);
    let call = |stage, objects: Arc<dyn ObjectStore>| {
        let pipeline = Pipeline::read(&crossing.path("crossing.toml"), &overrides)?;
        Run::open(pipeline, Store::create_on(objects)?, Stop::default(), &Silent)?.stage(stage)
    };
    let content = |objects: Arc<InMemory>| content(&Store::create_on(objects).unwrap());
    let step = [Stage::Rollout, Stage::Score, Stage::Advantage, Stage::Train];
    let state = Arc::new(InMemory::new());
    let mut struck = 0;
    for stage in [Stage::Prepare, Stage::Sft].into_iter().chain(step).chain(step).chain([Stage::Eval, Stage::Diagnose])
    {
        let before = state.fork();
        assert!(call(stage, state.clone()).unwrap());
        let unbroken = content(state.clone());
        let strike = |fault, write| {
            let objects = Arc::new(before.fork());
            let faulty = Arc::new(Faulty::new(objects.clone(), fault, write));
            let outcome = call(stage, faulty.clone());
            if let Err(error) = &outcome {
                assert_says(&format!("{error:#}"), &["injected"]);
                // Once a stage's work is committed, calling it again would start the next step's.
                let is_committed = committed_files(&Store::create_on(objects.clone()).unwrap()).len() == unbroken.len();
                call(if is_committed { Stage::Prepare } else { stage }, objects.clone()).unwrap();
            }
            assert_eq!(content(objects), unbroken, "{fault:?} at write {write} of {stage}");
            faulty.has_struck()
        };
        std::thread::scope(|scope| {
            let counts = [Fault::Refused, Fault::ReplyLost]
                .map(|fault| scope.spawn(move || (0..).take_while(|&write| strike(fault, write)).count()));
            struck += counts.map(|count| count.join().unwrap()).iter().sum::<usize>();
        });
    }
    println!("{struck} faults");
    assert!(struck > 600 && !content(state).contains_key("policies/crossing/rl-0001/optimizer.safetensors"));
}

/// A limit on the size of files fails a write part of the way through, as a full disk does.
#[test]
fn a_disk_that_takes_no_more_gives_a_clear_error_and_a_store_that_resumes() {
    let crossing = Crossing::quick();
    let unbroken = crossing.unbroken("");
    let store = crossing.path("full");
    let script = format!("trap '' XFSZ; ulimit -f 80; exec \"$0\" run crossing.toml --store {}", store.display());
    let mut limited = std::process::Command::new("bash");
    limited.current_dir(crossing.path("")).args(["-c", &script, env!("CARGO_BIN_EXE_rollbook")]);
    assert_says(&finish(&mut limited, 1).1, &["cannot write", &store.display().to_string(), "File too large"]);
    assert_says(
        &crossing.ok(&format!("status --store {}", store.display())).0,
        &["`train` next, which is failing", "cannot write"],
    );
    crossing.stages("run", &format!("--store {}", store.display()));
    assert_eq!(content(&Store::open(&store).unwrap()), unbroken);
}

#[test]
fn an_unreachable_bucket_gives_a_clear_error_and_a_store_that_resumes() {
    let crossing = Crossing::quick();
    let unbroken = crossing.unbroken("");
    crossing.stages("prepare sft rollout", "");
    let store =
        Some(crossing.store(STORE)).filter(|store| store.starts_with("s3:")).unwrap_or("s3://tests/store".into());
    let mut cut_off = crossing.command(&format!("run crossing.toml --store {store}"));
    cut_off.env("AWS_ENDPOINT_URL", crate::server::serve(|_| None)).env("AWS_REGION", "us-east-1");
    cut_off.env("AWS_ACCESS_KEY_ID", "key").env("AWS_SECRET_ACCESS_KEY", "hush");
    let error = finish(&mut cut_off, 1).1;
    assert!(error.contains(&format!("cannot read {store}/")) && !error.contains("hush"), "{error}");
    crossing.stages("run", "");
    assert_eq!(crossing.content(STORE), unbroken);
}
