//! The commit protocol, under races and under a failure of every write.

#![allow(clippy::unwrap_used)]

mod faulty;

use std::sync::Arc;
use std::time::Duration;

use faulty::{Fault, Faulty};
use object_store::memory::InMemory;
use rollbook_core::{Call, CallStatus, Episode, Message, Phase, Role, StopReason, ToolCall, Turn};
use rollbook_store::rows::{MetricRow, RolloutRow, Source};
use rollbook_store::{Committed, Draft, EpisodeRows, File, Log, Store};

/// One row and one policy file, both of which say who wrote them.
fn draft(step: usize, writer: usize) -> Draft {
    let mut draft = Draft::new(format!("step-{step}"), None, &writer).unwrap();
    let row = MetricRow {
        run_id: "run".into(),
        phase: Phase::Rl,
        step,
        name: "writer".into(),
        value: writer as f64,
        reward_version: None,
    };
    draft.add_rows(&[row]).unwrap();
    draft.add_policy_file(format!("{step}/weights"), vec![writer as u8]);
    draft
}

fn files(store: &Store) -> Vec<File> {
    Log::open(store, "run").unwrap().commits().iter().flat_map(|commit| commit.files.clone()).collect()
}

/// Checks that every commit reads whole, and that an outside reader sees nothing uncommitted. Returns
/// the committed steps, and how many files are published.
fn check(store: &Store) -> (Vec<usize>, usize) {
    use futures::TryStreamExt;
    let files = files(store);
    let rows: Vec<MetricRow> = store.rows(&files).unwrap();
    for (row, own) in rows.iter().zip(files.chunks(2)) {
        assert_eq!(store.read(&own[1]).unwrap(), vec![row.value as u8]);
    }
    let objects: Vec<_> = store.block_on(store.objects().list(None).try_collect()).unwrap();
    let published: Vec<_> =
        objects.iter().map(|object| object.location.as_ref()).filter(|path| !path.starts_with('_')).collect();
    assert!(published.iter().all(|path| files.iter().any(|file| file.path == *path)));
    (rows.iter().map(|row| row.step).collect(), published.len())
}

fn stage(store: anyhow::Result<Store>, writer: usize) -> anyhow::Result<()> {
    let mut log = Log::open(&store?, "run")?;
    log.finish_publishing()?;
    (1..=2).try_for_each(|step| log.commit(&draft(step, writer)).map(drop))
}

#[test]
fn whichever_request_fails_and_however_a_rerun_ends_with_each_row_once() {
    for fault in [Fault::Refused, Fault::ReplyLost, Fault::Killed, Fault::ReadRefused] {
        for write in 0.. {
            let objects = Arc::new(InMemory::new());
            let faulty = Arc::new(Faulty::new(objects.clone(), fault, write));
            let outcome = stage(Store::create_on(faulty.clone()), 1);
            let store = Store::create_on(objects).unwrap();
            let (steps, _) = check(&store);
            assert!(outcome.is_err() || steps == [1, 2], "{fault:?} at write {write}");

            stage(Ok(store.clone()), 2).unwrap();
            assert_eq!(check(&store), (vec![1, 2], 4), "{fault:?} at write {write}");
            if !faulty.has_struck() {
                assert!(write > 5);
                break;
            }
        }
    }
}

#[test]
fn a_marker_whose_reply_is_lost_is_recognised_as_our_own() {
    // The format, two outputs, and then the marker.
    let store = Store::create_on(Arc::new(Faulty::new(Arc::new(InMemory::new()), Fault::ReplyLost, 3))).unwrap();
    assert_eq!(Log::open(&store, "run").unwrap().commit(&draft(1, 1)).unwrap(), Committed::Ours);
    assert_eq!(check(&store), (vec![1], 2));
}

#[test]
fn of_eight_racing_writers_one_wins_each_piece_of_work() {
    let folder = tempfile::tempdir().unwrap();
    let race = |writer: usize| {
        let mut log = Log::open(&Store::create(folder.path()).unwrap(), "run").unwrap();
        let outcomes = (0..10).map(|step| {
            log.finish_publishing().unwrap();
            log.commit(&draft((step + writer) % 10, writer)).unwrap()
        });
        outcomes.filter(|outcome| *outcome == Committed::Ours).count()
    };
    let wins = std::thread::scope(|scope| {
        [0, 1, 2, 3, 4, 5, 6, 7].map(|writer| scope.spawn(move || race(writer))).map(|thread| thread.join().unwrap())
    });
    let (mut steps, published) = check(&Store::open(folder.path()).unwrap());
    steps.sort_unstable();
    assert_eq!((wins.iter().sum::<usize>(), steps, published), (10, (0..10).collect(), 20));
    assert_eq!(std::fs::read_dir(folder.path().join("_attempts")).unwrap().count(), 0);
}

#[test]
fn damage_and_newer_formats_are_named() {
    let folder = tempfile::tempdir().unwrap();
    stage(Store::create(folder.path()), 1).unwrap();
    let store = Store::open(folder.path()).unwrap();
    let files = files(&store);
    let error = |result: anyhow::Result<()>| format!("{:#}", result.unwrap_err());

    let half_written = folder.path().join("_attempts/run+killed/0.part#1");
    std::fs::create_dir(half_written.parent().unwrap()).and_then(|()| std::fs::write(&half_written, "?")).unwrap();
    store.clear_attempts(Duration::ZERO).unwrap();
    assert_eq!(folder.path().join("_attempts").read_dir().unwrap().count(), 0);

    std::fs::write(folder.path().join(&files[1].path), "?").unwrap();
    assert!(error(store.read(&files[1]).map(drop)).contains("1/weights is damaged"));
    std::fs::remove_file(folder.path().join(&files[0].path)).unwrap();
    assert!(error(store.rows::<MetricRow>(&files).map(drop)).contains("step-1.parquet was committed and is missing"));
    std::fs::remove_file(folder.path().join("_commits/run/0000000001.json")).unwrap();
    assert!(error(Log::open(&store, "run").map(drop)).contains("0000000001.json is missing"));
    std::fs::write(folder.path().join("_format.json"), r#"{"format_version": 99, "created_by": "7.0.0"}"#).unwrap();
    assert!(error(Store::create(folder.path()).map(drop)).contains("format version 99, from rollbook 7.0.0"));
    assert!(error(Log::open(&store, "../run").map(drop)).contains("cannot name a run"));
}

#[test]
fn an_episode_is_read_back_as_it_was_written() {
    let tool_calls =
        vec![ToolCall { name: "f".into(), arguments: serde_json::from_str(r#"{"z":1,"a":["é"]}"#).unwrap() }];
    let call = Call {
        turn: 0,
        call_index: 0,
        message_index: 1,
        result_index: None,
        call_id: Some("a".into()),
        name: None,
        arguments: "{oops\0".into(),
        result: None,
        status: CallStatus::Malformed,
        seconds: None,
        replay: Some(rollbook_core::Replay::Miss),
    };
    let turn = Turn {
        parent_turn: None,
        context_ids: vec![1, u32::MAX],
        sampled_ids: vec![3],
        logprobs: vec![-1e-30],
        kept_ids: Some(vec![vec![3, 4]]),
    };
    let episode = Episode {
        messages: vec![
            Message::new(Role::User, ""),
            Message { reasoning: Some("Hm.".into()), tool_calls, ..Message::new(Role::Assistant, "a\r\nb") },
        ],
        calls: vec![
            call.clone(),
            Call {
                call_index: 1,
                name: Some("f".into()),
                arguments: r#"{"z":1,"a":["é"]}"#.into(),
                status: CallStatus::Unanswered,
                ..call
            },
        ],
        turns: vec![turn.clone(), Turn { parent_turn: Some(0), context_ids: vec![], kept_ids: None, ..turn }],
        stop_reason: StopReason::EnvironmentError,
        error: Some("the disk is full".into()),
        seconds: Some(0.1),
        final_state: Some("{}".into()),
        agent_report: Some("[]".into()),
    };
    let rollout = RolloutRow {
        policy_version: Some("run/sft".into()),
        ..RolloutRow::new("run", ["t", "g", "r"].map(String::from), Source::Sampled, &episode)
    };
    let mut rows = EpisodeRows::default();
    let mut draft = Draft::new("one".into(), None, &()).unwrap();
    rows.push(rollout.clone(), episode.clone());
    rows.write(&mut draft).unwrap();
    let store = Store::create_on(Arc::new(InMemory::new())).unwrap();
    Log::open(&store, "run").unwrap().commit(&draft).unwrap();
    let mut read = Vec::new();
    let keep = |rollout, episode| {
        read.push((rollout, episode));
        Ok(())
    };
    EpisodeRows::visit(&store, &files(&store), |_| true, keep).unwrap();
    assert_eq!(read, [(rollout, episode)]);
}

#[test]
fn several_drafts_take_effect_together_or_not_at_all() {
    let store = Store::create_on(Arc::new(InMemory::new())).unwrap();
    let [mut slow, mut quick] = [(); 2].map(|()| Log::open(&store, "run").unwrap());
    quick.commit(&draft(2, 2)).unwrap();
    assert_eq!(slow.commit_all(&[draft(1, 1), draft(2, 1)]).unwrap(), Committed::Superseded);
    assert_eq!(check(&store), (vec![2], 2));
    assert_eq!(slow.commit_all(&[draft(1, 1), draft(3, 1)]).unwrap(), Committed::Ours);
    assert_eq!(check(&store), (vec![2, 1, 3], 6));
}

#[test]
fn a_long_log_opens_with_few_requests_and_needs_no_summary() {
    use object_store::ObjectStoreExt;
    let objects = Arc::new(InMemory::new());
    let store = Store::create_on(objects.clone()).unwrap();
    let mut log = Log::open(&store, "run").unwrap();
    (0..103).for_each(|step| _ = log.commit(&draft(step, 1)).unwrap());
    let open = || {
        let counted = Arc::new(Faulty::new(objects.clone(), Fault::Refused, 0));
        assert_eq!(Log::open(&Store::create_on(counted.clone()).unwrap(), "run").unwrap().commits(), log.commits());
        counted.requests()
    };
    assert!(open() < 15);
    store.block_on(objects.put(&"_commits/run/summary.json.zst".into(), "damaged".into())).unwrap();
    assert!(open() > 103);
}

#[test]
fn cleaning_keeps_what_was_committed_and_fences_out_a_writer_that_was_only_slow() {
    let objects = Arc::new(InMemory::new());
    // It dies after its marker, with nothing published.
    stage(Store::create_on(Arc::new(Faulty::new(objects.clone(), Fault::Killed, 4))), 1).unwrap_err();
    let store = Store::create_on(objects).unwrap();
    let mut slow = Log::open(&store, "run").unwrap();
    let mut late = draft(2, 2);
    slow.write_part(&mut late).unwrap();
    assert_eq!((store.clear_attempts(Duration::from_secs(3600)).unwrap(), check(&store)), (0, (vec![1], 0)));
    assert_eq!((store.clear_attempts(Duration::ZERO).unwrap(), check(&store)), (2, (vec![1], 2)));
    assert!(slow.commit(&late).unwrap_err().to_string().contains("took this work for abandoned"));
    assert_eq!(slow.commit(&draft(2, 2)).unwrap(), Committed::Ours);
    assert_eq!((check(&store), store.verify().unwrap()), ((vec![1, 2], 4), (4, Vec::new())));
}

#[test]
fn whichever_write_of_a_compaction_fails_every_listed_copy_is_whole() {
    let before = Arc::new(InMemory::new());
    stage(Store::create_on(before.clone()), 1).unwrap();
    let mut log = Log::open(&Store::create_on(before.clone()).unwrap(), "run").unwrap();
    log.compact().and_then(|_| log.commit(&draft(3, 1))).unwrap();
    for (fault, write) in
        [Fault::Killed, Fault::ReplyLost].into_iter().flat_map(|fault| (0..4).map(move |write| (fault, write)))
    {
        let objects = Arc::new(before.fork());
        let faulty = Arc::new(Faulty::new(objects.clone(), fault, write));
        let outcome = Log::open(&Store::create_on(faulty.clone()).unwrap(), "run").unwrap().compact();
        assert_eq!((outcome.is_err(), faulty.has_struck()), (write < 3, write < 3));
        let store = Store::create_on(objects).unwrap();
        let log = Log::open(&store, "run").unwrap();
        assert!(matches!(&log.compacted().unwrap()[..], [copy] if store.read(&copy.file).is_ok()));
        assert_eq!(log.compact().unwrap()[0].sources.len(), 3);
    }
}

#[test]
fn a_file_left_by_a_deleted_log_does_not_pass_for_a_new_one() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::create(folder.path()).unwrap();
    Log::open(&store, "run").unwrap().commit(&draft(1, 1)).unwrap();
    std::fs::remove_dir_all(folder.path().join("_commits")).unwrap();
    let error = Log::open(&store, "run").unwrap().commit(&draft(1, 2)).unwrap_err();
    assert!(error.to_string().contains("another file is there"), "{error}");

    ["tables", "policies"].iter().for_each(|name| std::fs::remove_dir_all(folder.path().join(name)).unwrap());
    Log::open(&store, "run").unwrap().finish_publishing().unwrap();
    assert_eq!(store.rows::<MetricRow>(&files(&store)).unwrap()[0].value, 2.0);
}

#[test]
fn a_failed_read_is_never_taken_for_damage() {
    let objects = Arc::new(InMemory::new());
    stage(Store::create_on(objects.clone()), 1).unwrap();
    for read in 0.. {
        let faulty = Arc::new(Faulty::new(objects.clone(), Fault::ReadRefused, read));
        let survey = Store::create_on(faulty.clone()).and_then(|store| store.survey());
        assert_eq!(survey.map(|survey| survey.logs[0].commits().len()).ok(), (!faulty.has_struck()).then_some(2));
        if !faulty.has_struck() {
            break;
        }
    }
}
