//! Whole runs on mixtures of experts, GPT-OSS, Qwen3.5 and quantised weights.

use serde_json::json;

use crate::crossing::{Crossing, STEP};
use crate::folder::assert_says;
use crate::samplers::on_server;

fn metric(crossing: &Crossing, aggregate: &str, name: &str) -> f64 {
    crossing.number(&format!("select {aggregate}(value) from metrics where name = 'training/{name}'"))
}

#[test]
fn sampler_and_trainer_agree_on_each_architecture_in_bf16() {
    for (name, flags) in [("gpt_oss", "--set model.lora_experts=true"), ("qwen3_5_moe", "--set model.quantize=4")] {
        let crossing = Crossing::quick().with_model(name);
        crossing.stages("run", &format!("--set model.precision=bf16 {flags}"));
        assert!(metric(&crossing, "max", "mismatch/max") < 1e-5, "{name}");
        assert_eq!(
            [metric(&crossing, "min", "routes/replayed"), metric(&crossing, "max", "routes/overruled")],
            [1.0, 0.0]
        );
        let without_routes = "select distinct split from rollouts where rollout_id not in (select rollout_id from routes) and source = 'sampled' order by 1";
        assert_eq!(crossing.rows(without_routes), json!([["test"], ["val"]]));
    }
}

#[test]
fn stale_rollouts_take_the_samplers_routes_and_the_metric_says_how_often_they_differ() {
    let crossing = Crossing::quick().with_model("granitemoe");
    let flags = "--set train.max_steps_off_policy=1 --set train.learning_rate=0.02";
    crossing.stages("prepare sft rollout rollout score advantage train", flags);
    let overruled = "select step, value > 0 from metrics where name = 'training/routes/overruled' order by 1";
    assert_eq!(crossing.rows(overruled), json!([[1, false], [2, true]]));
    assert!(metric(&crossing, "max", "mismatch/max") < 1e-5);
}

#[test]
fn a_servers_routes_are_taken_if_it_gives_them() {
    for kind in ["vllm", "sglang"] {
        let (crossing, mock) = on_server(Crossing::quick().with_model("granitemoe"), kind);
        crossing.stages(&format!("prepare sft {STEP}"), "");
        mock.lock().unwrap().gives_routes = true;
        crossing.stages(STEP, "");
        let shares = "select step, name, value from metrics where name like 'training/routes/%' order by 1, 2";
        let expected = json!([
            [1, "training/routes/replayed", 0.0],
            [2, "training/routes/overruled", 0.0],
            [2, "training/routes/replayed", 1.0]
        ]);
        assert_eq!(crossing.rows(shares), expected, "{kind}");
    }
}

#[test]
fn a_run_keeps_its_bits_and_a_fork_may_change_them() {
    let crossing = Crossing::quick();
    assert_says(&crossing.stages(&format!("prepare sft {STEP}"), "--set model.quantize=8"), &["weights of 8 bits"]);
    assert_says(&crossing.fails("rollout crossing.toml", 2), &["model.quantize changed", "from 8 to none", "--from"]);
    crossing.stages("run", "--set name=exact --from crossing@1 --steps 2");
    assert!(metric(&crossing, "max", "mismatch/max") < 1e-3);
    assert_says(&crossing.ok("export --policy crossing@1 -o adapter").1, &["weights of 8 bits", "--merged"]);
}

#[test]
fn settings_that_cannot_hold_are_refused_by_name() {
    let crossing = Crossing::quick();
    for (flags, cause) in [
        ("model.quantize=5", "must be 8 or 4"),
        ("model.quantize=8 --set sampler.kind=vllm --set sampler.url=http://127.0.0.1:9", "needs the built-in sampler"),
        ("model.lora_experts=true", "this model has no experts"),
    ] {
        assert_says(&crossing.fails(&format!("prepare crossing.toml --set {flags}"), 2), &[cause]);
    }
}

#[test]
fn an_adapter_of_a_model_that_also_reads_images_is_exported_under_both_its_names() {
    let crossing = Crossing::quick().with_model("qwen3_5");
    crossing.stages("prepare sft", "");
    assert_says(&crossing.ok("export --policy crossing@sft -o adapter").1, &["the folder `vllm`"]);
    let has_longer_names = |folder: &str| {
        let weights = std::fs::read(crossing.path(&format!("{folder}/adapter_model.safetensors"))).unwrap();
        String::from_utf8_lossy(&weights).contains("model.language_model.layers")
    };
    assert_eq!(["adapter", "adapter/vllm"].map(has_longer_names), [false, true]);
}
