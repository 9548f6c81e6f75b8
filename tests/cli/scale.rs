//! A large store: what is left unopened, compaction, `verify`, and limits on memory and input.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use futures::StreamExt;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use rollbook_pipeline::{Pipeline, Run, Stage, Stop};
use rollbook_store::Store;
use serde_json::{Value, json};

use crate::exactly_once::Silent;
use crate::faulty::{Fault, Faulty};
use crate::folder::{Folder, STORE, assert_says, finish};
use crate::logs::{episode, imported};

/// `score` reads neither the model nor the tasks' file.
pub(crate) const PIPELINE: &str =
    "name = 'generated'\nmodel.name = 'none/none'\ntasks.path = 'none.csv'\ntrain.steps = 9999";
/// It reads several tables, and its sums are exact.
pub(crate) const DIGEST: &str = "select step, count(*), sum(length(content)), sum(reward), max(tagged(final_text, 'final_output'))
    from rollouts join messages on messages.rollout_id = rollouts.rollout_id
    left join rewards on rewards.rollout_id = rollouts.rollout_id and reward_name = 'strict' group by step order by step";

pub(crate) fn generated(size: &str) -> Folder {
    let folder = Folder::new();
    folder.ok(&format!("bench --generate {size} --store {}", folder.store(STORE)));
    folder
}

/// Replaces an object of the store, or with `None` deletes it.
fn tamper(folder: &Folder, path: &str, content: Option<&'static str>) {
    let store = Store::open(Path::new(&folder.store(STORE))).unwrap();
    let path = path.into();
    match content {
        Some(content) => store.block_on(store.objects().put(&path, content.into())).map(drop),
        None => store.block_on(store.objects().delete(&path)),
    }
    .unwrap()
}

#[test]
fn a_query_opens_only_the_runs_and_steps_that_it_needs_and_verify_names_each_bad_file() {
    let folder = generated("4x2");
    folder.write_lines("logs.jsonl", [episode("a", "1")]);
    folder.ok("import logs.jsonl --run logs");
    assert_says(&folder.ok("verify").0, &["files are as they were committed"]);
    let queries = [
        "select count(*) from rollouts where run_id = 'generated' and step = 3",
        "select count(*) from rollouts join messages using (rollout_id) where rollouts.run_id = 'generated' and step = 3",
        "select count(*) from messages where run_id = 'logs'",
        "select count(*) from messages where rollout_id like 'generated/rl-0003%'",
    ];
    let before = queries.map(|query| folder.rows(query));
    let [lost, damaged] =
        ["rollouts", "messages"].map(|table| format!("tables/{table}/generated/rl-0001-train-g0000.parquet"));
    tamper(&folder, &lost, None);
    tamper(&folder, &damaged, Some("?"));
    tamper(&folder, "tables/rollouts/generated/copy.parquet", Some("?"));
    assert_eq!((queries.map(|query| folder.rows(query)), &before[0]), (before.clone(), &json!([[16]])));
    assert_says(
        &finish(folder.command("sql").arg("select max(seed) from rollouts"), 1).1,
        &[&lost, "was committed and is missing"],
    );
    let found = finish(&mut folder.command("verify"), 1).0;
    assert_says(
        &found,
        &[
            &format!("{lost} was committed and is missing"),
            &format!("{damaged} is damaged"),
            "copy.parquet is in no commit",
        ],
    );
}

#[test]
fn queries_give_the_same_rows_during_compaction_after_killing_it_and_without_its_copies() {
    let folder = generated("12x4");
    let rows = folder.rows(DIGEST);
    let store = Store::open(Path::new(&folder.store(STORE))).unwrap();
    let objects = || store.block_on(store.objects().list(Some(&"_compacted".into())).count());
    for copies in [1, 3] {
        let mut compaction = folder.start("compact", "log");
        std::thread::scope(|scope| {
            scope.spawn(|| assert_eq!(folder.rows(DIGEST), rows));
            while objects() < copies && compaction.0.try_wait().unwrap().is_none() {}
            compaction.0.kill().unwrap();
        });
        assert!(store.logs().unwrap()[0].compacted().unwrap().is_empty(), "it had finished before it was killed");
    }
    assert_says(&folder.ok("compact").0, &["generated: queries read 7 copies in place of 82 files"]);
    assert_eq!(folder.rows(DIGEST), rows);

    // A later commit is read beside the copies.
    folder.write("generated.toml", PIPELINE);
    folder.ok("score generated.toml");
    let later = folder.rows(DIGEST);
    assert!(later[0] == rows[0] && rows[11][3].is_null() && later[11][3].is_number());
    let copies = store.logs().unwrap()[0].compacted().unwrap();
    for (copy, content) in
        copies.iter().filter(|copy| ["messages", "rewards"].contains(&&*copy.table)).zip([None, Some("?")])
    {
        tamper(&folder, &copy.file.path, content);
        assert_eq!(folder.rows(DIGEST), later);
    }
    folder.ok("compact");
    folder.ok("verify");
    tamper(&folder, "tables/messages/generated/rl-0001-train-g0000.parquet", None);
    assert_eq!(folder.rows(DIGEST), later, "the copies are not read");
}

#[test]
#[ignore = "takes a minute"]
fn scoring_a_step_takes_hardly_more_requests_after_a_thousand_others() {
    let folder = Folder::new();
    folder.write("generated.toml", PIPELINE);
    let requests = |steps| {
        let objects = Arc::new(InMemory::new());
        rollbook_pipeline::generate(&Store::create_on(objects.clone()).unwrap(), [steps, 1], None, &Silent).unwrap();
        let counted = Arc::new(Faulty::new(objects, Fault::Refused, usize::MAX));
        let pipeline = Pipeline::read(&folder.path("generated.toml"), &[]).unwrap();
        let mut run =
            Run::open(pipeline, Store::create_on(counted.clone()).unwrap(), Stop::default(), &Silent).unwrap();
        assert!(run.stage(Stage::Score).unwrap() && run.status().is_ok());
        counted.requests()
    };
    // With 981 steps the summary is seven markers behind, which is the most.
    let [first, late] = [1, 981].map(requests);
    println!("{first} requests, and then {late}");
    assert!(2 * late <= 3 * first, "{first}, and then {late}");
}

#[test]
fn a_mistake_in_the_last_step_of_a_rescoring_leaves_nothing_behind() {
    let folder = generated("6x2");
    folder.write("late.sql", "select rollout_id, 1 as reward from rollouts where require(step < 6, 'too late')");
    assert_says(&folder.fails("rescore --reward late.sql", 2), &["too late"]);
    assert_eq!(folder.ok("clean --older-than 0s").0, "Cleared 0 attempts.\n");
    assert_eq!(folder.rows("select distinct reward_name from rewards"), json!([["strict"]]));

    // Each step is compared within itself, though one plan serves them all.
    folder.write("rank.sql", "select rollout_id, step - min(step) over () + count(*) over () as reward from rollouts");
    let racers = ["a", "b"].map(|log| folder.start("rescore --reward rank.sql", log));
    assert_eq!(racers.map(|mut racer| racer.exit_code()), [Some(0); 2]);
    assert_eq!(
        folder
            .rows("select reward, count(*) from rewards where reward_name = 'rank' and reward is not null group by 1"),
        json!([[16.0, 94]])
    );
    folder.assert_no_key_repeats();
}

#[test]
fn steps_that_share_a_plan_get_the_rows_and_the_report_that_they_get_alone() {
    let reward = "select rollout_id, seeded_random(rollout_id) as reward, turn_count as turns from rollouts where turn_count > 1";
    let results = ["", " and (select count(*) from rollouts) > 0"].map(|mixing| {
        let folder = generated("5x3");
        folder.write("mine.sql", format!("{reward}{mixing}"));
        folder.ok("rescore --reward mine.sql --steps 2");
        let (report, log) =
            folder.ok("rescore --reward mine.sql --against strict --evaluation exact_match --format json -vv");
        let mut comparison = report.parse::<Value>().unwrap()[0]["comparison"].take();
        comparison["against"]["mean"].take();
        let rows = folder.rows(
            "select rollout_id, reward, missing_reason, components, advantage from rewards
            left join advantages using (rollout_id, reward_name) where rewards.reward_name = 'mine' order by 1",
        );
        (log.matches("script=\"mine.sql\"").count(), comparison, rows)
    });
    let [(together, comparison, rows), (alone, expected_comparison, expected_rows)] = results;
    assert!(together + 3 == alone && comparison["sign_flips"].as_u64() > Some(0), "{together} and {alone} queries");
    assert_eq!((comparison, rows), (expected_comparison, expected_rows));
}

#[test]
#[ignore = "takes a minute"]
fn a_large_import_is_rescored_in_pieces_of_whole_groups() {
    let folder =
        imported((0..70_000).map(|number| episode(&(number % 35_000).to_string(), &(number / 35_000).to_string())));
    folder.write("value.sql", "select rollout_id, final_text::int as reward, count(*) over () as piece from rollouts");
    assert_eq!(folder.rescore("--reward value.sql --method dr_grpo")["scores"]["new"], 70_000);
    let counts = "select components, abs(advantage), count(*) from rewards join advantages using (rollout_id, reward_name) group by 1, 2 order by 3";
    assert_eq!(folder.rows(counts), json!([[r#"{"piece":4464.0}"#, 0.5, 4464], [r#"{"piece":65536.0}"#, 0.5, 65_536]]));
    assert_eq!(folder.rescore("--reward value.sql --method dr_grpo")["scores"]["new"], 0);
}

#[test]
fn a_query_over_its_memory_spills_or_says_so() {
    let folder = imported([episode("a", "1")]);
    let run = |sql: &str, code| {
        finish(folder.command("sql --format json").arg(sql).env("ROLLBOOK_SQL_MEMORY_MB", "96"), code)
    };
    let wide = "(select value, repeat(value::text, 60) as text from generate_series(1, 400000))";
    let joined = run(
        &format!("select count(*) filter (where a.text >= b.text) as same from {wide} a join {wide} b using (value)"),
        0,
    )
    .0;
    assert_eq!(joined.parse::<Value>().unwrap(), json!([{"same": 400_000}]));
    assert_says(&run(&format!("select length(string_agg(text, ',')) from {wide}"), 1).1, &["ROLLBOOK_SQL_MEMORY_MB"]);
}

#[test]
#[ignore = "unpacks gigabytes"]
fn input_past_each_limit_is_refused_under_a_cap_on_memory() {
    let folder = Folder::new();
    let gzip = |text: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
        encoder.write_all(text).and_then(|()| encoder.finish()).unwrap()
    };
    // Members that are joined end to end unpack as one text, here of 16 GiB.
    let endless =
        |start: &str, filler: String| [gzip(start.as_bytes()), gzip(filler.as_bytes()).repeat(1 << 14)].concat();
    let two = format!("{0}\n{0}\n", episode("a", "1"));
    folder.write("long.jsonl.gz", endless(&format!("{two}{{\"messages\": \""), "a".repeat(1 << 20)));
    folder.write("blank.jsonl.gz", &endless(&two, " ".repeat((1 << 20) - 1) + "\n")[..1 << 20]);
    folder.write("deep.jsonl", format!("{two}{{\"messages\": {}", "[".repeat(1 << 20)));
    folder.write("many.jsonl", format!("{two}{{\"messages\": [{}]}}", "{},".repeat(17 << 20)));

    let text = arrow::array::StringArray::from(vec!["a".repeat(1 << 18)]);
    let prompts = arrow::array::DictionaryArray::new(arrow::array::Int32Array::from(vec![0; 1 << 14]), Arc::new(text));
    let batch = arrow::array::RecordBatch::try_from_iter([("prompt", Arc::new(prompts) as _)]).unwrap();
    let options = parquet::arrow::arrow_writer::ArrowWriterOptions::new().with_skip_arrow_metadata(true);
    let mut writer = parquet::arrow::ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), options).unwrap();
    writer.write(&batch).unwrap();
    folder.write("tasks.parquet", writer.into_inner().unwrap());
    folder.write("wide.toml", "model.name = 'none/none'\ntasks = { path = 'tasks.parquet', expected = [] }");

    for (words, cause) in [
        ("import long.jsonl.gz --run a", "at most 256 MiB"),
        ("import blank.jsonl.gz --run a", "over 500 times its size"),
        ("import many.jsonl --run a", "at most 16 million values"),
        ("import deep.jsonl --run a", "line 3"),
        ("prepare wide.toml", "unpacked, it is over the limit"),
    ] {
        let mut capped = Command::new("bash");
        capped.args([
            "-c",
            &format!("ulimit -d 2000000; exec \"$0\" {words} --store store"),
            env!("CARGO_BIN_EXE_rollbook"),
        ]);
        assert_says(&finish(capped.current_dir(folder.path("")), 2).1, &[cause]);
    }
}
