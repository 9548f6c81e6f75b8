//! Python tools, and reward functions as TRL and verl call them, in whole runs.

use serde_json::{Value, json};

use crate::crossing::{Crossing, STEP};
use crate::folder::{assert_says, finish};
use crate::logs::{counting, scores};

/// Each function notes what it was given.
const REWARDS: &str = r#"
import json

def note(name, **given):
    print(json.dumps(given, default=vars), file=open(name + ".jsonl", "a"), flush=True)

def of_trl(prompts, completions, solution, reward_model, log_metric, **kwargs):
    note("trl", prompts=prompts, completions=completions, solution=solution, reward_model=reward_model, **{
        name: kwargs[name] for name in ("rare", "completion_ids", "trainer_state", "environments")})
    log_metric("size", len(completions))
    return [sum(ids) % 7 for ids in kwargs["completion_ids"]]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    note("verl", data_source=data_source, solution_str=solution_str, ground_truth=ground_truth, extra_info=extra_info)
    return {"score": len(solution_str), "acc": True, "pred": "text"}

def ours(rollout):
    return {"reward": 0, **{name: rollout[name] for name in ("step", "sampled_tokens", "context_tokens")}}
"#;

const TOOLS: &str = r#"
class Road:
    def reset(self, data_source, **kwargs):
        self.source = data_source

    def look(self):
        """Looks at the road."""
        return '{"road":"clear"}'
"#;

/// The crossing as verl would store it, with a worked example in each prompt.
fn of_verl() -> Crossing {
    let crossing = Crossing::quick().with_environment("[environment.tools.road]\npython = 'tools.py:Road'");
    let tasks = (100..112).map(|id| {
        let said = [("system", "Go."), ("user", "1 green"), ("assistant", "go"), ("user", &format!("{id} red"))];
        json!({
            "data_source": "roads",
            "prompt": said.map(|(role, content)| json!({"role": role, "content": content})),
            "reward_model": {"style": "rule", "ground_truth": "[1,  2]"},
            "extra_info": {"index": id},
            "rare": (id == 100).then_some(true),
            "split": (["val", "test"].get(id - 100).unwrap_or(&"train")),
        })
    });
    crossing.write_lines("tasks.jsonl", tasks);
    crossing.write("rewards.py", REWARDS);
    crossing.write("tools.py", TOOLS);
    crossing.edit("crossing.toml", |text| {
        let text = text
            .replace("tasks.csv", "tasks.jsonl")
            .replace("prompt = \"{{ id }} {{ light }}\"", "expected = 'reward_model.ground_truth'");
        text.replace("\"lottery.sql\"", "['rewards.py:of_trl', 'rewards.py:compute_score', 'rewards.py:ours']")
    });
    crossing
}

#[test]
#[ignore = "needs Python"]
fn each_form_of_reward_is_given_what_its_trainer_would_give_it() {
    let crossing = of_verl();
    crossing.stages(&format!("prepare sft {STEP}"), "--set rollout.live_groups=4");
    let noted = |name: &str| Vec::from_iter(crossing.read(name).lines().map(|line| line.parse::<Value>().unwrap()));

    // Once for each group, although both `rollout` and `score` needed the scores.
    let calls = noted("trl.jsonl");
    assert_eq!(calls.len() as f64, crossing.number("select count(*) from draws"));
    let first = &calls[0];
    let prompt = first["prompts"][0].as_array().unwrap();
    assert_eq!(json!([prompt.len(), prompt[2]]), json!([4, {"role": "assistant", "content": "go"}]));
    assert_eq!(first["completions"][2][0]["role"], "assistant");
    assert_eq!(first["solution"], json!(vec!["[1,  2]"; 3]));
    assert_eq!(first["reward_model"][0], json!({"style": "rule", "ground_truth": "[1,  2]"}));
    assert_eq!(
        json!([first["rare"], first["trainer_state"], first["environments"][1]]),
        json!([[null, null, null], {"global_step": 0}, {"source": "roads"}])
    );

    let of_verl = noted("verl.jsonl").remove(0);
    assert_eq!(json!([of_verl["data_source"], of_verl["ground_truth"]]), json!(["roads", "[1,  2]"]));
    assert!(of_verl["extra_info"]["index"].is_u64() && of_verl["solution_str"].is_string());

    let components =
        |name: &str| crossing.rows(&format!("select distinct components from rewards where reward_name = '{name}'"));
    assert_eq!(
        [components("of_trl"), components("compute_score")],
        [json!([[r#"{"size":3.0}"#]]), json!([[r#"{"acc":1.0}"#]])]
    );
    let agreeing = "select avg((json_get_float(components, 'step') = 1 and json_get_float(components, 'sampled_tokens') = sampled_tokens
        and json_get_float(components, 'context_tokens') = context_tokens)::double) from rewards join rollouts using (rollout_id) where reward_name = 'ours'";
    assert_eq!(crossing.number(agreeing), 1.0);

    // The example in the prompt is read, and never trained on.
    assert_eq!(crossing.number("select min(turn) from turns"), 1.0);
    assert!(crossing.number("select value from metrics where name = 'training/mismatch/max'") < 1e-3);
    let again = crossing.rescore("--reward rewards.py:of_trl --against weighted");
    assert_eq!((again["scores"]["new"].as_u64(), noted("trl.jsonl").len()), (Some(0), calls.len()));
}

#[test]
#[ignore = "needs Python"]
fn a_function_of_trl_sees_its_whole_group_as_text_or_as_messages() {
    let folder = counting(4);
    folder.write(
        "r.py",
        "def rank(completions, **kwargs):\n    return [sorted(completions, reverse=True).index(own) + 0 * len(own.strip()) for own in completions]\n\
         async def value(completions):\n    return [int(own[0]['content']) or None for own in completions]\n\
         def short(completions, **kwargs):\n    return [1]\n\
         def needy(completions, tests, **kwargs):\n    pass\n\
         def batch(data_sources, solution_strs, ground_truths, extra_infos):\n    return [{'score': len(solution_strs)}] * 4\n",
    );
    for (name, wanted) in
        [("rank", json!([3.0, 2.0, 1.0, 0.0])), ("value", json!([null, 1.0, 2.0, 3.0])), ("batch", json!(vec![4.0; 4]))]
    {
        folder.rescore(&format!("--reward r.py:{name}"));
        assert_eq!(scores(&folder, name, "reward"), wanted);
    }
    assert_says(&folder.fails("rescore --reward r.py:short", 1), &["r.py:short", "a list of 4 rewards"]);
    assert_says(&folder.fails("rescore --reward r.py:needy", 1), &["`tests`", "not among the tasks' columns"]);
    assert_says(&folder.fails("rescore --reward r.py:rnak", 2), &["`rnak`", "rank, value"]);
}

#[test]
#[ignore = "needs Python"]
fn the_probe_takes_no_string_of_a_program_for_a_tag() {
    let crossing = Crossing::new();
    let program = "def paid(completions, expected, **kwargs):\n    return [float(own[-1]['role'] == 'assistant' and right in own[-1]['content']) for own, right in zip(completions, expected)]";
    crossing.write("r.py", program);
    let (report, _) = finish(&mut crossing.command("check crossing.toml --set score.reward=r.py:paid"), 3);
    assert_says(&report, &["any tag", "no tag"]);
    assert!(!report.contains("<role>"), "{report}");
}
