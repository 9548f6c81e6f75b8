//! Stores that releases wrote. Each folder of `tests/stores` has one, with the pipeline that made it, and must never change.
//! Nor may the tiny model, whose hash they pin.

use std::process::Command;

use rollbook_store::rows::RewardVersionRow;
use rollbook_store::{Draft, Log, Store, Table};
use serde_json::{Value, json};

use crate::crossing::Crossing;
use crate::folder::{STORE, assert_says, finish};
use crate::support::{read_json, repository};

#[test]
fn every_released_store_opens_whole_and_resumes() {
    for folder in repository().join("tests/stores").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let crossing = Crossing::new();
        finish(Command::new("cp").arg("-R").arg(folder.join(".")).arg(crossing.path("")), 0);
        let ok = |words: &str| crossing.ok(&format!("{words} --store store")).0;
        let ask = |sql: &str| {
            finish(crossing.command("sql --format json --store store").arg(sql), 0).0.parse::<Value>().unwrap()
        };
        ok("verify");
        for (table, count) in read_json(folder.join("counts.json")).as_object().unwrap() {
            let rows = ask(&format!("select * from {}", Table::named(table).unwrap().name));
            assert!(*count == rows.as_array().unwrap().len() && *count != 0, "{table}");
        }
        let versions = "select reward_name, reward_version from reward_versions order by 1";
        let released_versions = ask(versions);
        crossing.edit("lottery.sql", |text| format!("-- A comment that came later.\n{text}"));
        assert_says(&ok("run crossing.toml --steps 3"), &["3 RL steps; it is finished"]);
        assert_eq!(
            ask("select parent_version from policies where step = 3"),
            json!([{"parent_version": "crossing/rl-0002"}])
        );
        // The old adapter, its optimizer and a step that was sampled under it are all put to use.
        assert!(
            ask("select value from metrics where step = 3 and name = 'training/mismatch/max'")[0]["value"]
                .as_f64()
                .unwrap()
                < 1e-3
        );
        assert_says(&ok("rescore --reward lottery.sql --run crossing"), &["already had these scores"]);
        assert_eq!(ask(versions), released_versions);
        assert_eq!(ask("select count(distinct method_version) as versions from advantages"), json!([{"versions": 1}]));
        assert_says(&ok("rescore --reward dense --against lottery --run crossing"), &["Stored"]);
        ok("report");
    }
}

#[test]
fn a_released_runs_pins_still_hold_and_one_that_is_missing_does_not_pass() {
    let crossing = Crossing::new();
    finish(Command::new("cp").arg("-R").arg(repository().join("tests/stores/format-1/.")).arg(crossing.path("")), 0);
    let said = crossing.fails("train crossing.toml --store store --set seed=1", 2);
    assert_says(&said, &["seed changed since the run `crossing` began, from 0 to 1"]);

    std::fs::remove_file(crossing.path("store/_commits/crossing/summary.json.zst")).unwrap();
    crossing.edit("store/_commits/crossing/0000000001.json", |text| text.replace(r#""seed":"0","#, ""));
    let said = crossing.fails("train crossing.toml --store store --set seed=1", 1);
    assert_says(&said, &["is damaged: it does not record seed"]);
}

/// The run is given versions that no longer fit their text, as an earlier release would have written them.
#[test]
fn a_run_goes_on_when_a_function_that_it_calls_has_been_corrected() {
    let folder = crate::lottery::project();
    let sql = "select rollout_id, numeric_match('1', '1')::int * seeded_random(rollout_id) as reward from rollouts";
    folder.write("lottery.sql", sql);
    folder.write("judge.sql", sql);
    folder.ok("run p.toml --steps 1");
    let store = Store::open(folder.store(STORE).as_ref()).unwrap();
    let mut log = Log::open(&store, "p").unwrap();
    let mut rows: Vec<RewardVersionRow> = store.rows(&Vec::from_iter(log.files().cloned())).unwrap();
    rows.iter_mut().for_each(|row| row.reward_version = format!("released-{}", row.reward_name));
    for (work, event) in [
        ("reward", json!({"stage": "accept_reward", "number": 0, "reward": "lottery@released-lottery"})),
        (
            "evaluation",
            json!({"stage": "accept_evaluation", "number": 1, "evaluation": "judge@released-judge", "is_correction": false}),
        ),
    ] {
        let mut draft = Draft::new(work.to_owned(), None, &event).unwrap();
        draft.add_rows(&std::mem::take(&mut rows)).unwrap();
        log.commit(&draft).unwrap();
    }
    let (summary, log) = folder.ok("run p.toml");
    assert_says(&log, &["corrected a function that lottery@released-lottery uses", "that judge@released-judge uses"]);
    assert_says(&summary, &["2 RL steps; it is finished"]);
}
