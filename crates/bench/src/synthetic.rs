//! A pipeline that any model can run: prompts of random numbers, and a reward that is as good as a coin.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rollbook_core::{Record, Rng};
use rollbook_model::Shape;
use serde_json::{Value, json};

use crate::work::Subject;

const TEMPLATE: &str = "{% for message in messages %}<|start|>{{ message.content }}<|end|>{% endfor %}\
                        {% if add_generation_prompt %}<|start|>{% endif %}";
const REWARD: &str = "select rollout_id, sampled_ids[1] % 2 as reward from turns where turn = 0";

/// The subject's own file, or one that is written into `folder`.
pub fn pipeline_of(subject: &Subject, folder: &Path) -> Result<PathBuf> {
    let model = match subject {
        Subject::Pipeline(path) => return Ok(path.clone()),
        Subject::Model(name) if Path::new(name).is_dir() => std::path::absolute(name)?.display().to_string(),
        Subject::Model(name) => name.clone(),
        Subject::Shape(name) => {
            write_model(&Shape::named(name)?, &folder.join("model")).map(|()| "model".to_owned())?
        }
    };
    let mut rng = Rng::new(0, "prompts");
    let mut numbers = |count| Vec::from_iter((0..count).map(|_| (2 + rng.below(98)).to_string())).join(" ");
    let tasks = (0..200).map(|_| json!({"prompt": numbers(32), "expected": "0"}));
    std::fs::write(folder.join("tasks.json"), Value::from_iter(tasks).to_string())?;
    std::fs::write(folder.join("coin.sql"), REWARD)?;
    let pipeline = json!({
        "model": {"name": model},
        "tasks": {"path": "tasks.json", "system": numbers(128)},
        "rollout": {"max_turns": 1, "max_tokens_per_turn": 32, "max_tokens_per_episode": 1024},
        "score": {"reward": "coin.sql"},
    });
    let path = folder.join("bench.toml");
    std::fs::write(&path, toml::to_string(&pipeline)?)?;
    Ok(path)
}

/// Each word of its tokenizer is the number of its id.
fn write_model(shape: &Shape, folder: &Path) -> Result<()> {
    std::fs::create_dir(folder)?;
    shape.write(folder)?;
    let specials = ["<|start|>", "<|end|>"];
    let word = |id: usize| specials.get(id).map_or(id.to_string(), |&special| special.to_owned());
    let added = specials.iter().zip(0..).map(|(content, id)| {
        json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let words: Record = (0..shape.config()?.vocab_size).map(|id| (word(id), id.into())).collect();
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": Value::from_iter(added),
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "2"},
    });
    std::fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;
    Ok(std::fs::write(folder.join("chat_template.jinja"), TEMPLATE)?)
}
