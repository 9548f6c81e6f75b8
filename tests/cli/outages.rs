//! Scorers that are down, work that never ends, and full disks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::json;

use crate::folder::{assert_says, finish, wait_until};
use crate::judges::write_judge;
use crate::logs::{counting, scores};
use crate::lottery::{in_shell, project, status};
use crate::server::{Answer, serve};
use crate::support::{items, processes_with};

#[test]
fn a_policy_that_was_scored_on_one_task_of_ten_is_never_the_best_and_holds_nothing_up() {
    let folder = project();
    let run = |steps| format!("run p.toml --set eval.evaluation=judge.py --set eval.skip_failed=true --steps {steps}");
    folder.ok(&run(1));
    folder.write("down", "vt");
    let (summary, log) = folder.ok(&run(3));
    assert_says(&log, &["rl-0002 on val stays pending", "the audit of rl-0003-train stays pending"]);
    assert_says(&summary, &["3 RL steps", "best       p/rl-0001  90.0% (59.6 to 98.2) on 10/10", "rl-0003 on val: "]);
    assert_eq!(status(&folder, "p")["is_finished"], false);

    std::fs::remove_file(folder.path("down")).unwrap();
    assert_says(&folder.ok(&run(3)).0, &["it is finished", "best       p/rl-0003"]);
    assert_eq!(
        folder.rows("select count(*), min(value) from metrics where name = 'val/num_tasks'"),
        json!([[4, 10.0]])
    );
}

#[test]
fn an_evaluation_that_may_not_skip_lets_training_end_before_it_fails_the_command() {
    let folder = project();
    folder.write("down", "vtx");
    assert_says(&folder.fails("run p.toml --set eval.evaluation=judge.py", 1), &["error: ", "it is down"]);
    let pending = status(&folder, "p");
    assert_eq!((&pending["steps"], items(&pending["pending_evaluations"]).len()), (&json!(2), 3));
    std::fs::remove_file(folder.path("down")).unwrap();
    assert_says(&folder.ok("run p.toml --set eval.evaluation=judge.py").0, &["it is finished"]);
}

#[test]
fn coverage_stands_beside_each_figure_and_an_evaluation_of_nothing_stays_pending() {
    let folder = project();
    folder.write("judge.sql", "select rollout_id, task_id < 'v6' as reward from rollouts where split = 'val' and (phase = 'base' or task_id < 'v6')");
    let summary = folder.ok("run p.toml").0;
    assert_says(
        &summary,
        &[
            "2 RL steps",
            "best       p/base  60.0% (31.3 to 83.2) on 10/10",
            "base on test: it has no success rate",
            "1 omitted",
        ],
    );
    assert_eq!(folder.number("select value from metrics where name = 'val/success_rate' and step = 2"), 1.0);
}

#[test]
fn a_judges_empty_answers_are_asked_for_again() {
    let folder = project();
    let is_down = Arc::new(AtomicBool::new(true));
    let seen = is_down.clone();
    let url = serve(move |_| {
        Answer::json(200, json!({"choices": [{"message": {"content": if seen.load(SeqCst) { "" } else { "10" }}}]}))
    });
    write_judge(&folder, &url, "");
    let run = "run p.toml --set eval.evaluation=judge.toml --steps 1";
    assert_says(&folder.ok(run).0, &["1 RL steps", "base on val: "]);
    is_down.store(false, SeqCst);
    assert_says(&folder.ok(run).0, &["it is finished", "100.0% (72.2 to 100.0) on 10/10"]);
}

#[test]
fn endless_sql_is_given_up_when_it_is_time_to_stop() {
    let folder = project();
    folder.write("lottery.sql", "with recursive c as (select 1 as n from rollouts union all select n + 1 from c) select rollout_id, (select count(*) from c) as reward from rollouts");
    folder.ok("prepare p.toml");
    folder.ok("rollout p.toml");
    let mut scoring = folder.start("-vv score p.toml", "log");
    wait_until(|| folder.read("log").contains("lottery.sql"));
    assert_eq!(scoring.terminate(), Some(0));
    assert_says(&folder.read("log"), &["lottery.sql: it was still running when it was time to stop"]);
    assert_says(&folder.ok("run p.toml --for 3s").0, &["0 RL steps"]);
}

#[test]
fn a_program_that_is_stuck_ends_with_rollbook_and_one_that_exits_is_reported_so() {
    let folder = counting(1);
    let marker = folder.path("stuck").display().to_string();
    folder.write("slow.py", format!("import os, re, subprocess\ndef reward(r):\n    subprocess.Popen(['sh', '-c', 'sleep 600; :', {marker:?}])\n    open('pid', 'w').write(str(os.getpid()))\n    return bool(re.match('(a+)+$', 'a' * 60 + 'b'))"));
    let mut rescoring = folder.start("rescore --reward slow.py", "log");
    wait_until(|| std::fs::read(folder.path("pid")).is_ok_and(|pid| !pid.is_empty()));
    rescoring.0.kill().unwrap();
    let has_ended =
        || std::fs::read(format!("/proc/{}/cmdline", folder.read("pid"))).map_or(true, |words| words.is_empty());
    wait_until(|| has_ended() && processes_with(&marker) == 0);

    folder.write("quits.py", "import sys\ndef reward(r):\n    sys.exit(0)");
    assert_says(&folder.fails("rescore --reward quits.py", 1), &["its process ended (exit status: 0)"]);
}

#[test]
fn the_code_that_was_hashed_is_the_code_that_runs() {
    let folder = counting(2);
    folder.write("helper.py", "VALUE = 1");
    // It saves its helper before importing it, and its first process ends, so that another has to start.
    folder.write("late.py", "import os\ndef reward(r):\n    open('helper.py', 'w').write('VALUE = 2')\n    if not os.path.exists('once'):\n        open('once', 'w')\n        os._exit(1)\n    import helper\n    return helper.VALUE");
    folder.ok("rescore --reward late.py --skip-failed");
    assert_eq!(folder.rows("select reward from rewards where reward is not null"), json!([[1.0]]));
    folder.ok("rescore --reward late.py --skip-failed");
    assert_eq!(scores(&folder, "late", "reward"), json!([2.0, 2.0]));

    folder.write("data.txt", "1");
    folder.write(
        "reads.py",
        "# rollbook: files = ['data.txt']\ndef reward(r):\n    open('data.txt', 'w').write('22')\n    return 22",
    );
    assert_says(&folder.fails("rescore --reward reads.py", 2), &["data.txt, has been edited"]);
    assert_eq!(folder.number("select count(*) from verdicts where reward_name = 'reads'"), 0.0);
}

#[test]
fn a_full_disk_is_reported_with_the_file_and_tears_no_recording() {
    let folder = project();
    let url = serve(|request| {
        let last = serde_json::from_slice::<serde_json::Value>(&request.body).unwrap()["messages"]
            .as_array_mut()
            .unwrap()
            .pop()
            .unwrap();
        let call = json!({"id": "c", "type": "function", "function": {"name": "t", "arguments": json!({"x": last["content"]}).to_string()}});
        Answer::json(200, json!({"choices": [{"message": {"role": "assistant", "tool_calls": [call]}}]}))
    });
    let recording = format!("sampler = {{ kind = 'chat', model = 'x', url = '{url}/v1' }}\n[environment]\nreplay = {{ path = 'rec.jsonl', record = true }}
        tools.t = {{ description = 'd', parameters = {{ type = 'object', properties.x.type = 'string' }}, sql = \"select printf('%.*c', 30000, 'x') as r\" }}");
    folder.write("recorded.toml", folder.read("p.toml").replace("max_turns = 1", "max_turns = 2") + &recording);
    let on_full_disk =
        |blocks: usize, words: &str| in_shell(&folder, &format!("trap '' XFSZ; ulimit -f {blocks}"), words);
    folder.ok("prepare recorded.toml");
    let log = on_full_disk(50, "eval recorded.toml").output().unwrap().stderr;
    assert_says(&String::from_utf8_lossy(&log), &["cannot record to rec.jsonl"]);
    assert!(folder.read("rec.jsonl").ends_with("}\n"));
    // A kill can leave half a line too.
    folder.edit("rec.jsonl", |text| text + r#"{"task_id":null,"tool":"t","argu"#);
    folder.ok("run recorded.toml");

    folder.ok("run p.toml --steps 1");
    assert_says(
        &finish(&mut on_full_disk(1, "export -o all.jsonl"), 1).1,
        &["nothing was written to all.jsonl", "too large"],
    );
    assert_says(
        &finish(&mut on_full_disk(1, "export --policy p@1 -o adapter"), 1).1,
        &["nothing was written to adapter"],
    );
    assert!(!folder.path("all.jsonl").exists() && !folder.path("adapter").exists());
}

#[test]
fn a_huge_reward_is_named_with_its_rollout() {
    let folder = project();
    folder.write(
        "lottery.sql",
        "select rollout_id, case when rollout_id like '%g0001/2' then 1e30 else 0 end as reward from rollouts",
    );
    let error = folder.fails("run p.toml --set advantage.method=dr_grpo", 2);
    assert_says(&error, &["the rollout p/rl-0001-train/g0001/2 has an advantage of 7.5e29 under the reward `lottery`"]);
}
