//! Bad input gets exit code 2 and a message that names the place and the cause.

use std::sync::mpsc;

use crate::crossing::Crossing;
use crate::folder::finish;
use crate::server::{Answer, serve};

#[test]
fn mistakes_in_a_pipeline_are_named_before_anything_is_stored() {
    let crossing = Crossing::new();
    crossing.write("broken.sql", "select rollout_id, final_txt as reward from rollouts");
    for (flags, cause) in [
        ("--set train.lerning_rate=1", "did you mean `learning_rate`?"),
        ("--set rolout.top_p=1", "did you mean `rollout`?"),
        ("--set train.steps=many", "train.steps"),
        ("--set train.steps", "write it as key=value"),
        ("--set rollout.temperature=0", "rollout.temperature is 0, and must be at least 0.01"),
        ("--set rollout.max_seconds=nan", "rollout.max_seconds is NaN"),
        ("--set rollout.max_tokens_per_episode=5", "leaves no room"),
        ("--set score.reward=strikt", "did you mean `strict`?"),
        ("--set score.reward=broken.sql", "broken.sql, line 1, column 20: there is no column `final_txt`"),
        ("--set eval.metrics=step", "must return a column named `success_rate`"),
        ("--set tasks.path=absent.csv", "absent.csv: No such file"),
        ("--set model.name=./absent", "is not a folder"),
        ("--set name=a/b", "cannot name a run"),
        ("--store s3://key:secret@bucket", "credentials come from the environment"),
    ] {
        let error = crossing.fails(&format!("run crossing.toml {flags}"), 2);
        assert!(error.contains(cause) && !error.contains("secret"), "{error}");
    }
    assert_eq!(crossing.number("select count(*) from tasks"), 0.0);

    crossing.edit("crossing.toml", |text| text.replace("lora_rank", "lora_rnak"));
    let error = crossing.fails("run crossing.toml", 2);
    assert!(
        error.contains("crossing.toml, line 5: unknown key `lora_rnak`") && error.contains("did you mean `lora_rank`?"),
        "{error}"
    );
}

#[test]
fn a_run_is_not_continued_under_something_else() {
    let crossing = Crossing::new();
    crossing.stages("prepare eval sft", "--set sft.steps=1");
    for (command, cause) in [
        ("score crossing.toml --set seed=1", "seed changed"),
        (
            "train crossing.toml --set model.lora_rank=4",
            "model.lora_rank changed since the run `crossing` began, from 8 to 4",
        ),
        ("prepare crossing.toml --set tasks.system=Hurry", "the held-out tasks or their prompts changed"),
        ("rollout crossing.toml --set environment.tools.look.busy_rate=0", "tools or fixtures changed"),
        ("sft crossing.toml", "[sft] changed"),
        ("eval crossing.toml --set rollout.temperature=0.5", "evaluated with eval.temperature = 1,"),
    ] {
        let error = crossing.fails(command, 2);
        assert!(error.contains(cause), "{error}");
    }
    crossing.edit("model/config.json", |text| text.replace("500.0", "600.0"));
    assert!(crossing.fails("rollout crossing.toml", 2).contains("the model's files changed"));
    crossing.ok("prepare crossing.toml --set name=another");
}

/// Serves the crossing's model as the hub would, and reports each request.
fn hub(crossing: &Crossing) -> (String, mpsc::Receiver<String>) {
    let folder = crossing.path("model");
    let (sender, requests) = mpsc::channel();
    let endpoint = serve(move |request| {
        let file = std::fs::read(folder.join(request.path.rsplit('/').next().unwrap()));
        let (status, body) = file.map_or((404, Vec::new()), |body| (200, body));
        sender.send(request.path).unwrap();
        let cause = if status == 404 { "\r\nx-error-code: EntryNotFound" } else { "" };
        Some(Answer { status, header: format!("x-repo-commit: {}{cause}", "a".repeat(40)), body })
    });
    (endpoint, requests)
}

#[test]
fn the_hub_is_asked_for_weights_only_of_a_supported_model_and_only_once() {
    let crossing = Crossing::new();
    let (endpoint, requests) = hub(&crossing);
    let prepare = |name: &str, code| {
        let mut command =
            crossing.command(&format!("prepare crossing.toml --set model.name=owner/{name} --set name={name}"));
        command
            .env("HF_ENDPOINT", &endpoint)
            .env("HF_HOME", crossing.path("hf"))
            .env_remove("HF_HUB_CACHE")
            .env_remove("HF_TOKEN");
        (finish(&mut command, code).1, requests.try_iter().collect::<Vec<_>>())
    };
    let (_, asked) = prepare("good", 0);
    assert!(asked.contains(&format!("/owner/good/resolve/{}/model.safetensors", "a".repeat(40))));
    assert_eq!(crossing.rows("select base_revision from policies")[0][0], "a".repeat(40));
    assert!(prepare("good", 0).1.is_empty());

    crossing.edit("model/config.json", |text| text.replace("\"llama\"", "\"gpt2\""));
    let (error, asked) = prepare("other", 2);
    assert!(error.contains("the architecture `gpt2` is not supported"), "{error}");
    assert!(asked.iter().all(|path| path.ends_with("/config.json")), "{asked:?}");
}
