//! A real llama.cpp server, with SmolLM2.

use std::process::{Command, Stdio};

use rollbook_model::{Lora, ModelFiles, Precision};
use rollbook_train::{Device, Job};
use serde_json::json;

use crate::crossing::Crossing;
use crate::folder::{Running, assert_says, wait_until};
use crate::mock_sampler::logprobs;
use crate::server::free_port;
use crate::support::{ask_peer, ids, items, numbers, repository};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[test]
#[ignore = "needs llama-server, Python with gguf, and the model hub"]
fn llama_cpp_samples_by_token_ids_and_plays_a_chat_model_a_user_and_a_judge() {
    let crossing = Crossing::quick();
    let port = free_port();
    let files = ModelFiles::from_hub(MODEL, "main", &|_, _, _| ()).unwrap();
    ask_peer("to_gguf.py", &json!({"folder": files.folder, "output": crossing.path("model.gguf")}));
    let mut server = Command::new("llama-server");
    server.args(["--port", &port.to_string(), "-c", "2048", "-t", "1", "-m"]).arg(crossing.path("model.gguf"));
    let _server = Running(server.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    let url = format!("http://127.0.0.1:{port}");
    wait_until(|| ureq::get(format!("{url}/health")).config().proxy(None).build().call().is_ok());

    let judge = std::fs::read_to_string(repository().join("pipelines/research-judge.toml")).unwrap();
    crossing.write("judge.toml", judge.replace("http://127.0.0.1:8080", &url));
    let user = format!("url = '{url}/v1'\nmodel = 'm'\nprompt = 'You see a {{{{ light }}}} light.'\nmax_tokens = 8");
    crossing.write(
        "real.toml",
        format!(
            "model.name = '{MODEL}'\ntasks = {{ path = 'tasks.csv', prompt = 'Say yes or no: is {{{{ id }}}} even?' }}\nscore.reward = 'judge.toml'\n\
             sampler = {{ kind = 'llama_cpp', url = '{url}', model = 'm' }}\n[environment.user]\n{user}\n\
             [rollout]\ntasks_per_step = 2\ngroup_size = 4\nmax_turns = 2\nmax_tokens_per_turn = 24\ntemperature = 0.8"
        ),
    );
    for flags in ["", "--set name=chat --set sampler.kind=chat"] {
        ["prepare", "rollout", "score"].iter().for_each(|stage| _ = crossing.ok(&format!("{stage} real.toml {flags}")));
    }
    let fates = "select rollouts.run_id, count(reward), count(error), max(turn_count) from rollouts join rewards using (rollout_id) group by 1 order by 1";
    assert_eq!(crossing.rows(fates), json!([["chat", 8, 0, 2], ["real", 8, 0, 2]]));

    let mut learner = Device::Cpu.load(&files, Job { precision: Some(Precision::F32), rank: 1, tokens: 256 }).unwrap();
    learner.reset(Lora { rank: 1, alpha: 1.0 }, 0);
    let turns = crossing.rows("select context_ids, sampled_ids, logprobs from turns where turn = 0");
    let mut gaps = Vec::new();
    for turn in items(&turns) {
        let ours = logprobs(&*learner, [ids(&turn[0]), ids(&turn[1])].concat(), items(&turn[0]).len(), 0.8);
        gaps.extend(ours.into_iter().zip(numbers(&turn[2])).map(|(ours, theirs)| (f64::from(ours) - theirs).abs()));
    }
    let mean = gaps.iter().sum::<f64>() / gaps.len() as f64;
    println!("{mean:.4} nats over {} tokens", gaps.len());
    assert!(mean < 0.02 && crossing.number("select count(*) from turns where parent_turn = 0") > 0.0, "{mean}");

    let flags = format!("--set sampler.kind=llama_cpp --set sampler.url={url}");
    assert_says(&crossing.fails(&format!("run crossing.toml {flags}"), 2), &["another vocabulary"]);
}
