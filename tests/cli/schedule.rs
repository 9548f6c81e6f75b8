//! Stages on a schedule, in one process and in several.

use serde_json::{Value, json};

use crate::crossing::Crossing;
use crate::folder::{STORE, assert_says, wait_until};
use crate::server::{Answer, serve};
use crate::support::repository;

fn scheduled() -> Crossing {
    let crossing = Crossing::quick();
    let lines = ["sft", "rollout", "score", "advantage", "train", "eval"].map(|stage| format!("{stage} = \"50ms\"\n"));
    crossing.edit("crossing.toml", |text| format!("{text}\n[schedule]\n{}", lines.concat()));
    crossing
}

fn status(crossing: &Crossing) -> Value {
    serde_json::from_str::<Value>(&crossing.ok("status --format json").0).unwrap()[0].take()
}

#[test]
fn a_synchronous_schedule_that_is_stopped_and_started_again_gives_the_store_of_run() {
    let crossing = scheduled();
    let flags = "--set train.max_steps_off_policy=0";
    let unbroken = crossing.unbroken(flags);
    let mut first = crossing.start(&format!("schedule crossing.toml {flags} --set schedule.eval=@yearly"), "log");
    wait_until(|| crossing.read("log").contains("step 1:"));
    assert_eq!(first.terminate(), Some(0));
    assert_says(&crossing.read("log"), &["Run it again, and it resumes."]);
    assert_eq!(crossing.read("log").matches("model: on").count(), 1);

    let mut second = crossing.command(&format!("schedule crossing.toml {flags} --set"));
    assert_says(&crate::folder::finish(second.arg("schedule.eval=* * * * * *"), 0).0, &["3 RL steps; it is finished"]);
    assert_eq!(crossing.content(STORE), unbroken);
}

#[test]
fn racing_workers_scorers_and_trainers_make_one_line_of_policies_within_the_bound() {
    let crossing = scheduled();
    let flags = "--set train.steps=12 --set train.max_steps_off_policy=2 --set rollout.tasks_per_step=12";
    crossing.stages("prepare sft", flags);
    let roles = ["rollout", "rollout", "rollout", "score,advantage", "score,advantage", "train", "train"];
    let racers = Vec::from_iter(roles.iter().enumerate().map(|(index, stages)| {
        crossing.start(
            &format!("schedule crossing.toml --stages {stages} {flags} --set optimizer.keep_last=1"),
            &index.to_string(),
        )
    }));
    for (index, mut racer) in racers.into_iter().enumerate() {
        let code = racer.exit_code();
        let log = crossing.read(&index.to_string());
        assert!(
            code == Some(0) && !log.contains("failed") && (index > 2 || log.contains("rollout: 2 groups")),
            "{log}"
        );
    }
    crossing.assert_no_key_repeats();
    let line = "select count(*), count(distinct parent_version) from policies where phase = 'rl'";
    assert_eq!(crossing.rows(line), json!([[12, 12]]));
    let offered = "select count(*), count(*) filter (where excluded_reason = 'stale') from batches where step > 0";
    assert_eq!(crossing.rows(offered), json!([[12 * 12 * 3, 0]]));

    // The manual's query follows the parent links, and trusts nothing that the trainer noted.
    let manual = std::fs::read_to_string(repository().join("docs/scheduling.md")).unwrap();
    let ages = crossing.rows(manual.split("```sql").nth(1).unwrap().split("```").next().unwrap());
    let (ages, tokens): (Vec<_>, Vec<_>) =
        ages.as_array().unwrap().iter().map(|row| (row[1].as_u64(), row[2].as_f64().unwrap())).unzip();
    assert!(ages.iter().all(|age| matches!(age, Some(0..=2))) && ages.iter().any(|&age| age > Some(0)), "{ages:?}");
    assert_eq!(tokens.iter().sum::<f64>(), crossing.number("select sum(cardinality(trainer_logprobs)) from batches"));
}

#[test]
fn a_failing_stage_backs_off_and_status_says_why_nothing_moves() {
    let crossing = scheduled();
    let is_up = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    let seen = is_up.clone();
    let url = serve(move |request| {
        let body = json!({"choices": [{"message": {"content": format!("<score>{}</score>", request.body.len() % 2)}}]});
        let status = if seen.load(std::sync::atomic::Ordering::SeqCst) { 200 } else { 503 };
        Answer::json(status, body)
    });
    crate::judges::write_judge(&crossing, &url, "");
    let flags = "--set score.reward=judge.toml --set train.max_steps_off_policy=1 --set schedule.eval=off";
    let mut running = crossing.start(&format!("schedule crossing.toml {flags}"), "log");
    wait_until(|| crossing.read("log").contains("score failed, and rests for at least 2s"));
    wait_until(|| status(&crossing)["stages"][3]["backlog"] == 2);
    let text = crossing.ok("status").0;
    let stages = status(&crossing)["stages"].take();
    assert_says(
        &text,
        &["step 1 would need `score` next, which is failing, and `rollout` waits at the staleness bound", "503"],
    );
    assert!(
        stages[2]["last_success"].is_string() && stages[3]["last_success"].is_null() && stages[3]["is_failing"] == true
    );
    assert_eq!(crossing.number("select max(step) from rollouts"), 2.0);

    is_up.store(true, std::sync::atomic::Ordering::SeqCst);
    assert_eq!(running.exit_code(), Some(0), "{}", crossing.read("log"));
    assert_says(&crossing.ok("status").0, &["3 RL steps", "training is over, and the run needs `eval`"]);
}

#[test]
fn a_mistake_that_no_retry_can_mend_ends_the_schedule() {
    let crossing = scheduled();
    crossing.stages("prepare sft", "");
    crossing.stages("rollout", "--set model.precision=bf16");
    assert_says(&crossing.fails("schedule crossing.toml --set seed=1", 2), &["seed changed"]);
    assert_says(
        &crossing.fails("schedule crossing.toml --set schedule.train=hourly", 2),
        &["schedule.train is `hourly`"],
    );
    assert_says(
        &crossing.fails("schedule crossing.toml --set train.max_mismatch=1e-6", 1),
        &["log-probabilities differ"],
    );
}

#[test]
fn a_scheduled_worker_takes_over_the_groups_of_one_that_died() {
    let crossing = scheduled();
    crossing.stages("prepare sft", "");
    let store = rollbook_store::Store::open(crossing.store(STORE).as_ref()).unwrap();
    assert!(rollbook_store::Log::open(&store, "crossing").unwrap().claim("rl-0001-train-g0000"));
    let mut worker = crossing.start("schedule crossing.toml --stages rollout", "log");
    wait_until(|| crossing.read("log").matches("rollout: 2 groups").count() == 6);
    assert_eq!(worker.terminate(), Some(0));
    let steps = Vec::from_iter(crossing.read("log").split("groups of step ").skip(1).map(|rest| rest[..1].to_owned()));
    assert!(steps[..2] == ["1", "2"] && steps.iter().filter(|step| *step == "1").count() == 2, "{steps:?}");
}

#[test]
fn run_for_a_time_exits_with_whole_steps_and_the_next_night_goes_on() {
    let crossing = Crossing::quick();
    crossing.stages("prepare sft eval", "");
    let mut steps = 0;
    wait_until(|| {
        assert_says(&crossing.ok("run crossing.toml --steps 100000 --for 1s").0, &["Run it again, and it resumes."]);
        steps = status(&crossing)["steps"].as_u64().unwrap();
        steps >= 4
    });
    assert_eq!(crossing.number("select count(distinct step) from batches where step > 0"), steps as f64);
    crossing.assert_no_key_repeats();
}
