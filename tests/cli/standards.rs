//! Pipelines whose environments follow verifiers or OpenEnv, on the real packages.

use serde_json::json;

use crate::crossing::{Crossing, STEP};
use crate::folder::{assert_says, finish, wait_until};
use crate::support::{processes_with, python_with, repository};

/// Has the warmed-up crossing's model and budgets, with `sections` for its tasks and its environment.
fn write_pipeline(crossing: &Crossing, name: &str, sections: &str) {
    let usual = "
        model = { name = 'model', device = 'cpu', lora_rank = 8 }
        from.policy = 'crossing@sft'
        rollout = { tasks_per_step = 2, group_size = 3, max_turns = 4, max_tokens_per_turn = 6 }
        train = { steps = 1, learning_rate = 5e-4 }";
    crossing.write(&format!("{name}.toml"), format!("{usual}\n{sections}"));
    for peer in ["openenv_crossing.py", "verifiers_crossing.py"] {
        crossing.write(peer, std::fs::read(repository().join("tests/peers").join(peer)).unwrap());
    }
}

fn stages(crossing: &Crossing, stages: &str, words: &str) {
    stages.split(' ').for_each(|stage| _ = crossing.ok(&format!("{stage} {words}")));
}

#[test]
#[ignore = "needs verifiers, in the Python that ROLLBOOK_VERIFIERS_PYTHON names"]
fn a_verifiers_environment_brings_its_tasks_its_loop_and_its_rubric() {
    let crossing = Crossing::warmed_up();
    let sections = format!(
        "tasks = {{ val_count = 1, test_count = 1 }}\n[verifiers]\ntaskset = 'verifiers-crossing'\ninterpreter = {:?}",
        python_with("VERIFIERS")
    );
    write_pipeline(&crossing, "own", &sections);
    for (key, cause) in [
        ("verifiers.taskset=nowhere", "'nowhere' not found"),
        ("verifiers.config.taskset.colour=red", "taskset.colour: Extra inputs"),
        ("verifiers.config.agent.runtime.type=prime", "verifiers.config.agent.runtime is the remote `prime`"),
        ("verifiers.config.retries.max_retries=1", "two attempts in one rollout"),
        ("verifiers.role=judge", "['agent']"),
        ("tasks.system=Drive.", "writes its own prompts"),
    ] {
        assert_says(&crossing.fails(&format!("prepare own.toml --set {key}"), 2), &[cause]);
    }

    stages(&crossing, &format!("prepare {STEP}"), "own.toml --set rollout.group_size=4");
    let agrees = "select count(*), bool_and(reward = 0.75 * json_get_float(components, 'right') + 0.25 * json_get_float(components, 'looked')),
            bool_and(json_get_float(components, 'turns') = turn_count),
            bool_and((json_get_float(components, 'right') = 1) = (final_text = '<final_output>' || json_get_str(input, 'answer') || '</final_output>'))
        from rollouts join rewards using (rollout_id) join tasks on tasks.run_id = rollouts.run_id and tasks.task_id = rollouts.task_id where rollouts.run_id = 'own' and kind = 'training'";
    assert_eq!(crossing.rows(agrees), json!([[8, true, true, true]]));
    assert!(crossing.number("select value from metrics where name = 'training/mismatch/max'") < 1e-3);
    // Its default harness would have offered a shell, too.
    assert_eq!(
        crossing.rows("select distinct name, status from tool_calls where run_id = 'own'"),
        json!([["look", "ok"]])
    );

    // The rubric fails after a budget has cut the turn off, which is still no fault of the policy's.
    let faulty = r#"own.toml --set name=faulty --set verifiers.config.taskset.faults=["","raises","nan"]"#;
    let flags = "--set rollout.tasks_per_step=6 --set rollout.group_size=2 --set rollout.max_tokens_per_turn=1";
    stages(&crossing, "prepare rollout score", &format!("{faulty} {flags}"));
    let endings = "select json_get_str(input, 'fault'), stop_reason, count(reward) > 0,
            bool_and(error like '%rubric is down%' or error like '%`right` is nan%')
        from rollouts join rewards using (rollout_id) join tasks on tasks.run_id = rollouts.run_id and tasks.task_id = rollouts.task_id
        where rollouts.run_id = 'faulty' and kind = 'training' group by 1, 2 order by 1";
    let expected = json!([
        ["nan", "environment_error", false, true],
        ["raises", "environment_error", false, true],
        [null, "turn_token_limit", true, null]
    ]);
    assert_eq!(crossing.rows(endings), expected);

    stages(
        &crossing,
        "prepare rollout score",
        "own.toml --set name=short --set rollout.max_turns=1 --set rollout.tasks_per_step=1",
    );
    let cut = "select distinct stop_reason, reward from rollouts join rewards using (rollout_id) where rollouts.run_id = 'short' and kind = 'training'";
    assert_eq!(crossing.rows(cut), json!([["turn_limit", 0.0]]));

    let hurried =
        "own.toml --set name=hurried --set verifiers.config.agent.timeout.rollout=0.01 --set rollout.tasks_per_step=1";
    crossing.ok(&format!("prepare {hurried}"));
    assert_says(&crossing.fails(&format!("rollout {hurried}"), 1), &["a time limit of its own: agent_timeout"]);

    crossing.edit("verifiers_crossing.py", |text| text.replace("0.75", "0.5"));
    assert_says(&crossing.fails("rollout own.toml --set train.steps=2", 2), &["changed"]);
    wait_until(|| processes_with("verifiers_crossing") == 0);
}

#[test]
#[ignore = "needs OpenEnv, in the Python that ROLLBOOK_OPENENV_PYTHON names"]
fn an_openenv_environments_tools_are_offered_and_each_step_is_rewarded_in_its_turn() {
    let crossing = Crossing::warmed_up();
    let command = json!([python_with("OPENENV"), "-m", "uvicorn", "openenv_crossing:tools", "--port", "$PORT"]);
    crossing.write("few.csv", "id,light,split\n600,red,val\n601,green,test\n602,red,train\n603,green,train\n");
    let sections = format!(
        "tasks = {{ path = 'few.csv', prompt = '{{{{ id }}}} {{{{ light }}}}' }}\nenvironment.openenv.command = {command}"
    );
    write_pipeline(&crossing, "own", &sections);
    for stage in ["prepare", "rollout", "score"] {
        finish(crossing.command(&format!("{stage} own.toml")).env("REWARD_OF_A_LOOK", "0.25"), 0);
    }
    let episodes = "select agent_report, final_state, reward, count(*) from rollouts join rewards using (rollout_id)
        where rollouts.run_id = 'own' and kind = 'training' group by 1, 2, 3";
    let report = r#"{"rewards":[0.25,0.0],"metrics":{"done":0.0}}"#;
    assert_eq!(crossing.rows(episodes), json!([[report, r#"{"step_count":1}"#, 0.25, 6]]));

    // A tool that earns nothing can be recorded, and one that earns cannot.
    let recorded = "own.toml --set environment.tools.look.key=[] --set environment.replay.record=true";
    let earning = format!("{recorded} --set name=earning --set environment.replay.path=earning.jsonl");
    crossing.ok(&format!("prepare {earning}"));
    let refused = finish(crossing.command(&format!("rollout {earning}")).env("REWARD_OF_A_LOOK", "1"), 1);
    assert_says(&refused.1, &["`look` earned a reward"]);
    let free =
        format!("{recorded} --set name=free --set environment.replay.path=free.jsonl --set rollout.max_concurrency=3");
    stages(&crossing, "prepare rollout", &free);
    assert!(crossing.number("select count(*) from tool_calls where run_id = 'free' and replay = 'hit'") >= 3.0);
}

#[test]
#[ignore = "needs OpenEnv, in the Python that ROLLBOOK_OPENENV_PYTHON names"]
fn seeds_make_tasks_and_check_finds_an_environment_that_ignores_them() {
    let crossing = Crossing::warmed_up();
    let command = json!([python_with("OPENENV"), "-m", "uvicorn", "openenv_crossing:steps", "--port", "$PORT"]);
    let sections = format!(
        "tasks = {{ val_count = 2, test_count = 2, prompt = '{{{{ prompt }}}} red' }}
        [environment.openenv]\ncommand = {command}\nseeds = 8\nreply = 'metres'\nobservation = ['view']"
    );
    write_pipeline(&crossing, "own", &sections);
    assert_says(&crossing.fails("prepare own.toml --set environment.openenv.reply=meters", 2), &["`metres`"]);
    let check = |flags: &str| finish(&mut crossing.command(&format!("check own.toml {flags}")), 3);
    let (found, log) = check("");
    assert_says(
        &found,
        &["2 episodes were answered and rewarded the same", "None of 8 tasks is passed by doing nothing"],
    );
    assert!(!log.contains("opens differently"), "{log}");
    let openings = "select count(*), bool_and(content = prompt and prompt = 'road ' || json_get_int(input, 'seed') || ' red')
        from messages join rollouts using (rollout_id) join tasks on tasks.run_id = rollouts.run_id and tasks.task_id = rollouts.task_id where rollouts.run_id = 'own' and message_index = 0";
    assert_eq!(crossing.rows(openings), json!([[4, true]]));

    let (found, log) = check("--set name=lucky --set environment.openenv.reset.fault=chance");
    assert_says(&log, &["opens differently for one seed"]);
    assert_says(&found, &["2 of 2 episodes were answered or rewarded otherwise"]);
}
