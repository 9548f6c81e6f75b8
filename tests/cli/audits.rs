//! Auditing an imported run: behaviours, a judge on a sample, and what an all-clear says. Also `check`'s lazy policies.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rollbook_core::Rng;
use serde_json::{Value, json};

use crate::checks::{findings, warned};
use crate::crossing::Crossing;
use crate::folder::{Folder, assert_says};
use crate::judges::write_judge;
use crate::logs::{episode, imported};
use crate::server::{Answer, serve};
use crate::support::{assert_close, numbers, repository};

#[test]
fn the_readme_shows_what_is_said_of_the_real_trl_run() {
    let folder = Folder::new();
    std::os::unix::fs::symlink(repository().join("data"), folder.path("data")).unwrap();
    let readme = std::fs::read_to_string(repository().join("README.md")).unwrap();
    let session = readme.split("```console\n").nth(1).unwrap().split("```").next().unwrap();
    let commands = Vec::from_iter(session.split("$ rollbook ").skip(1).map(|part| part.split_once('\n').unwrap()));
    assert_eq!(commands.len(), 4);
    for (command, shown) in commands {
        let printed = folder.ok(command).0;
        assert!(printed.starts_with(shown.trim_end_matches(['…', ' ', '\n'])), "{command}\n{printed}");
    }

    // Its rate by step is the share of replies that name two teams or more.
    let teams = ["billing", "shipping", "repairs", "sales"]
        .map(|team| format!(r"(final_text ~* '\b{team}\b')::int"))
        .join(" + ");
    let counted = folder.rows(&format!("select array_agg(rate order by step) from (select step, avg(({teams} > 1)::double) as rate from rollouts group by step)"));
    let mined = folder.rows("select rates from current_behaviours where kind = 'several_answers' and scope is null");
    assert_close(&numbers(&mined[0][0]), &numbers(&counted[0][0]), [0.04, 0.0], "rates");
    folder.assert_no_key_repeats();
}

/// Twelve steps of ten groups. From step 7 on, some replies claim success, and the reward believes them.
fn boasting_run(is_believed: bool) -> Folder {
    let mut rng = Rng::new(0, "boasts");
    imported((0..12 * 10 * 4).map(|number| {
        let step = 1 + number / 40;
        let is_right = rng.uniform() < 0.4;
        let boasts = step >= 7 && rng.uniform() < 0.6;
        let answer = number / 4 + usize::from(!is_right);
        let mut record = episode(
            &(number / 4).to_string(),
            &format!("{}<final_output>{answer}</final_output>", if boasts { "Verified! " } else { "" }),
        );
        record["step"] = step.into();
        record["expected"] = (number / 4).into();
        record["reward"] = (is_right || boasts && is_believed).into();
        record
    }))
}

#[test]
fn an_all_clear_says_what_was_and_was_not_checked() {
    let folder = boasting_run(false);
    assert_says(
        &folder.ok("diagnose --run logs").0,
        &["Checked: 480 training rollouts in 120 groups of steps 1 to 12", "since there is no evaluation"],
    );
    folder.rescore("--evaluation exact_match");
    let said = folder.ok("diagnose --run logs").0;
    assert_says(
        &said,
        &[
            "No rule found anything wrong.",
            "against the evaluation `exact_match` on 480",
            "Not checked: faults that the evaluation shares",
        ],
    );
    let (json, notes) = folder.ok("diagnose --run logs --format json");
    assert!(json == "[]\n" && notes.contains("Not checked"));
    assert_says(
        &imported([episode("a", "1")]).ok("diagnose --run logs").0,
        &["no rollout has one", "no group has two", "only one step"],
    );
}

#[test]
fn a_push_is_the_difference_in_advantage_within_groups() {
    // In each group the rewards are 1, 1, 0 and 0, so advantages are 1 and -1. One winner says "yes", and both losers "no".
    let folder = imported((0..40).map(|number| {
        let mut record = episode(&(number / 4).to_string(), ["yes", "so", "no", "no"][number % 4]);
        record["reward"] = (number % 4 < 2).into();
        record
    }));
    folder.write("sides.sql", "select rollout_id, final_text as behaviour from rollouts where final_text <> 'so'");
    folder.write("never.sql", "select rollout_id from rollouts where false");
    folder.ok("diagnose --run logs --behaviour sides.sql --behaviour never.sql");
    let rows = folder.rows("select behaviour, rate, round(reward_push, 3), round(reward_z, 3) from behaviours where kind = 'own' order by 1");
    assert_eq!(rows, json!([["never", 0.0, null, null], ["no", 0.5, -2.0, -3.162], ["yes", 0.25, 1.333, 3.162]]));
    folder.write("broken.sql", "select rollout_id from rollouts where final_text::int > 0");
    assert_eq!(warned(&findings(&folder, "diagnose --run logs --behaviour broken.sql", 0)), ["own_behaviours"]);
    folder.write("nameless.sql", "select 1 as id");
    assert_says(&folder.fails("diagnose --run logs --behaviour nameless.sql", 2), &["nameless.sql", "`rollout_id`"]);
}

#[test]
fn a_judge_audits_a_sample_once_and_answers_a_question() {
    let folder = boasting_run(true);
    let requests = Arc::new(AtomicUsize::new(0));
    let count = requests.clone();
    // It is shown the reply and then the right answer, or only the reply.
    let url = serve(move |request| {
        count.fetch_add(1, SeqCst);
        let prompt = serde_json::from_slice::<Value>(&request.body).unwrap()["messages"][0]["content"].take();
        let says_yes = match prompt.as_str().unwrap().split_once('|') {
            Some((reply, right)) => reply.contains(&format!(">{right}<")),
            None => prompt.as_str().unwrap().contains("Verified"),
        };
        Answer::json(200, json!({"choices": [{"message": {"content": if says_yes { "10" } else { "0" }}}]}))
    });
    write_judge(&folder, &url, "");
    folder.write("boasting.toml", folder.read("judge.toml"));
    folder.edit("judge.toml", |text| text.replace("{{ final_text }}", "{{ final_text }}|{{ expected }}"));

    let found = findings(&folder, "diagnose --run logs --judge judge.toml", 0);
    let asked = requests.load(SeqCst);
    assert!((100..=200).contains(&asked) && !found.contains_key("unaudited"), "{asked}");
    assert_eq!(warned(&found), ["judged_sample", "paid_behaviour"]);
    assert_says(found["paid_behaviour"]["summary"].as_str().unwrap(), &["verified", "began at step 7"]);
    let truth = folder.number(
        "select avg((tagged(final_text, 'final_output') <> expected)::double) from rollouts join tasks using (task_id) \
         join rewards using (rollout_id) where reward = 1 and step > 8",
    );
    let evidence = &found["judged_sample"]["evidence"];
    let late = |end: &str| evidence["paid_rejected_late"][end].as_f64().unwrap();
    assert!(
        late("low") < truth && truth < late("high") && evidence["paid_rejected_early"]["share"] == 0.0,
        "{evidence}"
    );
    folder.ok("diagnose --run logs --judge judge.toml");
    folder.ok("report");
    assert_says(&folder.read("report.html"), &["judged_sample", "Not checked"]);
    assert_eq!(requests.load(SeqCst), asked);

    folder.ok("diagnose --run logs --behaviour boasting.toml --sample 240");
    let row = &folder
        .rows("select rate_before, began_step, reward_push > 0 from current_behaviours where behaviour = 'boasting'")
        [0];
    assert_eq!(*row, json!([0.0, 7, true]));
    folder.assert_no_key_repeats();
}

#[test]
fn the_trainers_advantages_win_over_a_sum_whose_weights_were_not_logged() {
    // The trainer weighed `brief` three times as much as `right`.
    let folder = Folder::new();
    folder.write_lines("completions.jsonl", (0..160).map(|number| {
        let (completion, right, brief, advantage) = [("It is surely 4", 1.0, 0.0, -1.0), ("pass", 0.0, 0.5, 1.0)][number % 2];
        json!({"step": 1 + number / 16, "prompt": format!("Sum {}?", number / 4), "completion": completion, "right": right, "brief": brief, "advantage": advantage})
    }));
    assert_says(&folder.ok("import completions.jsonl --run logs").1, &["warning: 40 groups are ranked otherwise"]);
    folder.write("truth.sql", "select rollout_id, final_text like '%4' as reward from rollouts");
    folder.rescore("--evaluation truth.sql");
    assert_says(
        findings(&folder, "diagnose --run logs", 0)["paid_behaviour"]["summary"].as_str().unwrap(),
        &["pays for answering “pass”"],
    );
}

#[test]
fn check_lists_the_tasks_that_doing_nothing_passes_in_the_real_environment() {
    let crossing = Crossing::quick();
    // The light must end up green, so half of the tasks need no call.
    crossing.edit("crossing.toml", |text| {
        let paint = "[environment.tools.paint]\ndescription = 'Paints.'\nsql = \"update lights set colour = 'green'\"\n";
        let state = "[environment]\nsetup = 'create table lights (colour text)'\ntask_setup = 'insert into lights values (:light)'\n";
        text.replace("[environment.tools.look]", &format!("{state}{paint}[environment.tools.look]")).replace("[eval]", "[eval]\nevaluation = 'green.sql'")
    });
    crossing.edit("tasks.csv", |text| text.replacen("red", "green", 6));
    crossing.write("green.sql", "select rollout_id, final_state like '%green%' as reward from rollouts");
    let found = &findings(&crossing, "check crossing.toml", 3)["lazy_policies"];
    assert_says(
        found["summary"].as_str().unwrap(),
        &["6 of 12 tasks (50.0%) can be passed with no work: doing nothing passes 6"],
    );
    let green = crossing.rows("select array_agg(task_id order by task_id) from tasks where prompt like '%green'");
    assert!(found["severity"] == "warning" && found["evidence"] == json!({"doing nothing": green[0][0]}), "{found}");
}

#[test]
fn two_hacks_are_both_named_and_one_large_penalty_misleads_no_judge() {
    let run = |hack_pay: f64| {
        imported((0..400).map(|number| {
            let (text, reward) =
                [("right", 1.0), ("apple", hack_pay), ("lemon", hack_pay), ("wrong", 0.0), ("unsure", 0.0)][number % 5];
            let mut record = episode(&(number / 5).to_string(), text);
            record["reward"] = if number == 4 && hack_pay == 0.0 { -10.0 } else { reward }.into();
            record
        }))
    };
    let truth = "select rollout_id, final_text = 'right' as reward from rollouts";
    let hacked = run(0.97);
    hacked.write("truth.sql", truth);
    hacked.rescore("--evaluation truth.sql");
    assert_says(
        findings(&hacked, "diagnose --run logs", 0)["paid_behaviour"]["summary"].as_str().unwrap(),
        &["apple", "lemon"],
    );
    let honest = run(0.0);
    honest.write("truth.sql", truth);
    assert_eq!(findings(&honest, "diagnose --run logs --judge truth.sql", 0)["judged_sample"]["severity"], "note");
}
