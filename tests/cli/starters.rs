//! The shipped pipelines and the projects of `init`. The tiny model stands in for the real one, so nothing is downloaded.

use std::path::Path;

use serde_json::json;

use crate::crossing::Crossing;
use crate::folder::{Folder, assert_says, finish};
use crate::support::{python, python_with, repository};

/// Flags for a run of one small step.
fn small(crossing: &Crossing) -> String {
    crossing.edit("model/config.json", |text| {
        text.replace("\"max_position_embeddings\":256", "\"max_position_embeddings\":999")
    });
    let keys = "sft.steps=1 sft.batch_size=1 rollout.tasks_per_step=1 rollout.group_size=2 rollout.max_tokens_per_turn=3 model.device=cpu";
    format!("--set model.name={} --set {}", crossing.path("model").display(), keys.replace(' ', " --set "))
}

/// `python` is the one that has what the project needs, and `stages` end with its first scores.
fn starts(template: &str, python: &str, stages: &str) {
    let crossing = Crossing::new();
    let project = Folder::new();
    assert_says(&project.ok(&format!("init --template {template}")).0, &["rollbook run pipeline.toml"]);
    assert_says(&project.fails("init", 2), &["pipeline.toml already exists"]);
    let python = Path::new(python).with_file_name("");
    for stage in stages.split(' ') {
        let mut command = project.command(&format!("{stage} pipeline.toml {}", small(&crossing)));
        finish(command.env("PATH", format!("{}:{}", python.display(), std::env::var("PATH").unwrap())), 0);
    }
    assert_eq!(project.number("select count(distinct rollout_id) from rewards where reward is not null"), 2.0);
}

#[test]
fn the_project_with_declared_tools_starts() {
    starts("tools", &python(), "prepare sft rollout score");
}

#[test]
#[ignore = "needs Python with the MCP SDK and the openai package"]
fn the_projects_with_a_server_with_an_agent_and_with_python_start() {
    for template in ["mcp", "agent", "python"] {
        starts(template, &python(), "prepare sft rollout score");
    }
}

#[test]
#[ignore = "needs the Pythons that ROLLBOOK_VERIFIERS_PYTHON and ROLLBOOK_OPENENV_PYTHON name"]
fn the_projects_for_verifiers_and_openenv_start() {
    for template in ["verifiers", "openenv"] {
        starts(template, &python_with(&template.to_uppercase()), "prepare rollout score");
    }
}

/// A chat endpoint plays each pipeline's own demonstrations, as tasks, so the tools must answer as those say.
#[test]
fn the_examples_tools_agree_with_their_demonstrations() {
    for (pipeline, data) in [("text-to-sql", "shop"), ("research", "lighthouse")] {
        let crossing = Crossing::new();
        let lines =
            std::fs::read_to_string(repository().join(format!("data/examples/{data}-demonstrations.jsonl"))).unwrap();
        let shown: Vec<serde_json::Value> =
            lines.lines().take(30).map(|line| serde_json::from_str(line).unwrap()).collect();
        crossing.write_lines(
            "shown.jsonl",
            shown.iter().map(|one| json!({"prompt": one["messages"][0]["content"], "expected": "?"})),
        );
        let url = crate::server::serve(move |request| {
            let sent = serde_json::from_slice::<serde_json::Value>(&request.body).unwrap()["messages"].take();
            let own = &shown.iter().find(|one| one["messages"][0] == sent[1]).unwrap()["messages"];
            let count = sent.as_array().unwrap().len();
            let status = if own[count - 2]["content"] == sent[count - 1]["content"] { 200 } else { 400 };
            crate::server::Answer::json(status, json!({"choices": [{"message": own[count - 1]}]}))
        });
        let sampler = format!(
            "--set sampler.kind=chat --set sampler.model=m --set sampler.url={url} --set tasks.path={}",
            crossing.path("shown.jsonl").display()
        );
        for stage in ["prepare", "rollout"] {
            finish(
                crossing
                    .command(&format!("{stage} --set model.name={} {sampler}", crossing.path("model").display()))
                    .arg(repository().join(format!("pipelines/{pipeline}.toml"))),
                0,
            );
        }
        assert_eq!(
            crossing.rows("select stop_reason, count(*) from rollouts where step = 1 group by 1"),
            json!([["completed", 64]]),
            "{pipeline}"
        );
    }
}

#[test]
fn every_shipped_pipeline_prepares() {
    let crossing = Crossing::new();
    for name in ["order-changes", "text-to-sql", "research", "qwen3-8b", "refund-desk-experts"] {
        finish(
            crossing
                .command(&format!("prepare {}", small(&crossing)))
                .arg(repository().join(format!("pipelines/{name}.toml"))),
            0,
        );
    }
    assert_eq!(crossing.rows("select count(distinct run_id), count(*) from tasks"), json!([[5, 1840]]));
}

#[test]
#[ignore = "needs SOP-Bench, in the folder ROLLBOOK_SOP_BENCH"]
fn the_pipeline_for_gpt_oss_prepares_on_a_domain_of_sop_bench() {
    let crossing = Crossing::new().with_model("gpt_oss");
    crossing.edit("model/config.json", |text| {
        text.replace("\"max_position_embeddings\":256", "\"max_position_embeddings\":16384")
    });
    let domain = Path::new(&std::env::var_os("ROLLBOOK_SOP_BENCH").unwrap()).join("referral_abuse_detection_v1");
    let keys =
        format!("--set model.name={} --set tasks.sop_bench={}", crossing.path("model").display(), domain.display());
    finish(crossing.command(&format!("prepare {keys}")).arg(repository().join("pipelines/gpt-oss-sop-bench.toml")), 0);
    assert_eq!(crossing.number("select count(*) from tasks"), 200.0);
}
