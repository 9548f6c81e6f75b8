//! Agents in the SDKs that people use, unchanged.

use serde_json::json;

use crate::crossing::{Crossing, STEP};
use crate::folder::finish;
use crate::support::{python_with, repository};

const GROUP_SIZE: usize = 3;
/// Each is a function of `sdk_agents.py`, with the reward that it is trained on.
const AGENTS: [(&str, &str); 8] = [
    ("agents_sdk", "lottery.sql"),
    ("agents_sdk_streamed_by_id", "lottery.sql"),
    ("pydantic_ai", "lottery.sql"),
    ("langgraph", "lottery.sql"),
    ("strands", "lottery.sql"),
    ("anthropic", "lottery.sql"),
    ("anthropic_streamed", "lottery.sql"),
    ("sagemaker", "reported"),
];
/// The keys are dummies. Tracing is turned on here, for rollbook to turn off.
const VARIABLES: [(&str, &str); 8] = [
    ("OPENAI_API_KEY", "dummy"),
    ("ANTHROPIC_API_KEY", "dummy"),
    ("AWS_ACCESS_KEY_ID", "dummy"),
    ("AWS_SECRET_ACCESS_KEY", "dummy"),
    ("AWS_EC2_METADATA_DISABLED", "true"),
    ("MLFLOW_DISABLE_TELEMETRY", "true"),
    ("LANGSMITH_TRACING", "true"),
    ("LANGSMITH_API_KEY", "dummy"),
];

/// Runs `stages` of a fork of the warmed-up run, which is named after its agent.
fn fork(crossing: &Crossing, agent: &str, stages: &str, flags: &str) {
    let command = json!([python_with("SDK"), repository().join("tests/peers/sdk_agents.py"), agent]);
    for stage in stages.split(' ') {
        let words = format!(
            "{stage} crossing.toml --set name={agent} --set from.policy=crossing@sft --set rollout.tasks_per_step=1 \
             --set rollout.group_size={GROUP_SIZE} --set rollout.temperature=0.7 --set environment.tools={{}} {flags}"
        );
        finish(crossing.command(&words).args(["--set", &format!("agent.command={command}")]).envs(VARIABLES), 0);
    }
}

#[test]
#[ignore = "needs the agent SDKs, in the Python that ROLLBOOK_SDK_PYTHON names"]
fn an_agent_in_each_sdk_uses_its_tool_and_is_trained_on_the_tokens_that_were_sampled() {
    let crossing = Crossing::new();
    crossing.edit("model/config.json", |text| {
        text.replace(r#""max_position_embeddings":256"#, r#""max_position_embeddings":999"#)
    });
    crossing.stages("prepare sft", "");
    crossing.write("lottery.sql", "select rollout_id, seeded_random(rollout_id) as reward from rollouts");
    for (agent, reward) in AGENTS {
        fork(&crossing, agent, &format!("prepare {STEP}"), &format!("--set score.reward={reward}"));
        let of_run = format!("where run_id = '{agent}'");
        let endings = crossing.rows(&format!("select stop_reason, error, turn_count from rollouts {of_run}"));
        assert_eq!(endings, json!(vec![json!(["completed", null, 2]); GROUP_SIZE]), "{agent}");
        let calls =
            crossing.rows(&format!("select name, status, result, count(*) from tool_calls {of_run} group by 1, 2, 3"));
        assert_eq!(calls, json!([["look", "ok", r#"{"road":"clear"}"#, GROUP_SIZE]]), "{agent}");
        let metric =
            |name: &str| crossing.number(&format!("select value from metrics {of_run} and name = 'training/{name}'"));
        assert_eq!(metric("datums_per_trajectory"), 1.0, "{agent}");
        assert!(metric("mismatch/max") < 1e-3, "{agent}");
    }
    let rewards = crossing.rows("select reward from rewards where run_id = 'sagemaker' order by rollout_id");
    assert_eq!(rewards, json!([[0.0], [0.25], [0.5]]));

    // The tiny model writes no JSON, so the SDK raises on its reply. Some rollouts call the tool until their turns run out.
    fork(
        &crossing,
        "agents_sdk_with_schema",
        "prepare rollout score",
        "--set score.reward=reported --set rollout.max_tokens_per_turn=500",
    );
    let punished = "select distinct stop_reason, reward from rollouts join rewards using (rollout_id) \
        where rollouts.run_id = 'agents_sdk_with_schema' and stop_reason <> 'turn_limit'";
    assert_eq!(crossing.rows(punished), json!([["invalid_call_limit", 0.0]]));
    assert!(!crossing.path("left-loopback").exists(), "{}", crossing.read("left-loopback"));
}
