//! Rewards in Python.

use std::process::Stdio;

use serde_json::json;

use crate::crossing::{Crossing, STEP};
use crate::folder::{Folder, assert_says};
use crate::logs::{call, counting, episode, imported, scores};

/// Notes each answer that it scores in `asked`, and misbehaves on the answer 3 while `trouble` says how.
const TROUBLED: &str = r#"
import os, time

def reward(rollout):
    answer = rollout["final_text"]
    if answer == "3" and os.path.exists("trouble"):
        exec(open("trouble").read())
    print(answer, file=open("asked", "a"), flush=True)
    print("noise")
    return int(answer)
"#;

fn asked(folder: &Folder) -> usize {
    folder.read("asked").lines().count()
}

#[test]
#[ignore = "needs Python"]
fn a_program_that_fails_crashes_or_hangs_loses_nothing_already_scored() {
    for (trouble, cause) in [
        ("1 / 0", "ZeroDivisionError"),
        ("os._exit(7)", "its process ended"),
        ("time.sleep(999)", "more than max_seconds = 3"),
    ] {
        let folder = counting(6);
        folder.write("mine.py", format!("# rollbook: max_seconds = 3{TROUBLED}"));
        folder.write("trouble", trouble);
        assert_says(&folder.fails("rescore --reward mine.py", 1), &["mine.py", cause, "5 of 6 verdicts are stored"]);
        assert_eq!(folder.rows("select count(*), sum(reward) from verdicts"), json!([[5, 12.0]]));
        assert_eq!(
            folder.rescore("--reward mine.py --skip-failed --dry-run")["scores"]["missing"],
            json!({"scorer_failed": 1})
        );

        std::fs::remove_file(folder.path("trouble")).unwrap();
        folder.rescore("--reward mine.py");
        assert_eq!((scores(&folder, "mine", "reward"), asked(&folder)), (json!([0.0, 1.0, 2.0, 3.0, 4.0, 5.0]), 6));
    }
}

#[test]
#[ignore = "needs Python"]
fn verdicts_are_stored_while_a_program_hangs_so_that_a_kill_loses_none() {
    let folder = counting(40);
    folder.write("mine.py", format!("# rollbook: max_seconds = 600\n# rollbook: max_concurrency = 2{TROUBLED}"));
    folder.write("trouble", "time.sleep(999)");
    let mut child = folder.command("rescore --reward mine.py").stderr(Stdio::null()).spawn().unwrap();
    let is_stored = (0..200).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(300));
        folder.number("select count(*) from verdicts") == 39.0
    });
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(is_stored);
    std::fs::remove_file(folder.path("trouble")).unwrap();
    folder.rescore("--reward mine.py");
    assert_eq!(asked(&folder), 40);
}

#[test]
#[ignore = "needs Python"]
fn no_input_is_scored_twice_and_a_fix_anywhere_is_really_rerun() {
    let folder = imported(["1", "1", "2"].map(|answer| episode("a", answer)));
    folder.write(
        "mine.py",
        format!("from helper import SCALE{}", TROUBLED.replace("int(answer)", "SCALE * int(answer)")),
    );
    folder.write("helper.py", "SCALE = 1");
    folder.rescore("--reward mine.py");
    folder.ok("import logs.jsonl --run copy");
    folder.edit("mine.py", |text| format!("# rollbook: max_seconds = 99\n{text}"));
    assert_eq!((folder.rescore("--reward mine.py")["scores"]["new"].as_u64(), asked(&folder)), (Some(3), 2));

    folder.write("helper.py", "SCALE = 2");
    folder.rescore("--reward mine.py --run logs");
    assert_eq!(asked(&folder), 4);
    assert_eq!(
        folder.number("select sum(reward) from current_rewards where run_id = 'logs' and reward_name = 'mine'"),
        8.0
    );
}

#[test]
#[ignore = "needs Python"]
fn a_program_takes_parameters_scores_turns_abstains_and_mixes_with_sql() {
    let with_call = |answer: &str| {
        let mut messages = call("look", r#"{"n": 2}"#, "ok").to_vec();
        messages.push(json!({"role": "assistant", "content": answer}));
        json!({"task_id": "a", "messages": messages})
    };
    let folder = imported(["turns", "none", "nan"].map(with_call));
    folder.write(
        "parts.py",
        r#"
def reward(rollout, last=1):
    turns = [rollout["tool_calls"][0]["arguments"]["n"], last]
    return {"turns": {"reward": turns, "size": 7, "reason": "Fine."}, "none": None, "nan": float("nan")}[rollout["final_text"]]
"#,
    );
    folder.rescore("--reward parts.py --param last=0.5");
    assert_eq!(scores(&folder, "parts", "turn_rewards"), json!([[2.0, 0.5], null, null]));
    assert_eq!(scores(&folder, "parts", "missing_reason"), json!([null, "null", "not_finite"]));
    assert_eq!(scores(&folder, "parts", "json_get_float(components, 'size')")[0], 7.0);

    folder.write(
        "mix.sql",
        "-- rollbook: uses = ['parts.py']\nselect rollout_id, reward + length(reason) as reward from verdicts where reward_name = 'parts'",
    );
    folder.rescore("--reward mix.sql --param parts.last=3");
    assert_eq!(scores(&folder, "mix", "reward"), json!([10.0, null, null]));
    std::fs::copy(folder.path("parts.py"), folder.path("pieces.py")).unwrap();
    folder.write("mix.sql", std::fs::read_to_string(folder.path("mix.sql")).unwrap().replace("parts", "pieces"));
    folder.rescore("--reward mix.sql --param pieces.last=3");
    assert_eq!(scores(&folder, "mix", "reward"), json!([10.0, null, null]));
    assert_says(&folder.fails("rescore --reward parts.py --param lats=1", 2), &["parts.py", "lats"]);
}

#[test]
#[ignore = "needs Python"]
fn a_program_trains_and_evaluates_a_run_as_the_same_sql_would() {
    let crossing = Crossing::new();
    let program = "def reward(rollout):\n    return rollout['final_text'] == f\"<final_output>{rollout['expected']}</final_output>\"";
    crossing.write("right.py", program);
    crossing.write("judged.py", program);
    crossing.stages(&format!("prepare sft {STEP} eval"), "--set score.reward=right.py --set eval.evaluation=judged.py");
    assert_eq!(crossing.number("select max(step) from policies"), 1.0);
    for flags in ["--reward strict --against right", "--evaluation exact_match --against judged"] {
        let report = crossing.rescore(flags);
        let [rollouts, lowered] = ["rollouts", "lowered"].map(|key| report["comparison"][key].as_u64().unwrap());
        assert!(
            rollouts >= 32 && lowered == 0 && report["comparison"]["against"]["mean"].as_f64() > Some(0.2),
            "{report}"
        );
    }
}
