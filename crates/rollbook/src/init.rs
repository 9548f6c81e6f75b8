//! `rollbook init`: a small project to start from.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use rollbook_core::{BlameInput, refuse};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Template {
    Tools,
    Mcp,
    Agent,
    Python,
    Verifiers,
    Openenv,
}

/// Each file's name and text.
macro_rules! files {
    ($folder:literal: $($name:literal),*) => {
        vec![$(($name, include_str!(concat!("../../../", $folder, "/", $name)))),*]
    };
}

pub(crate) fn run(template: Template, out: &mut impl Write) -> Result<()> {
    let (mut files, first) = match template {
        Template::Tools => (files!("pipelines/starters/tools": "pipeline.toml"), ""),
        Template::Mcp => (files!("pipelines/starters/mcp": "pipeline.toml", "server.py"), "  pip install 'mcp>=2'\n"),
        Template::Python => (files!("pipelines/starters/python": "pipeline.toml", "tools.py", "rewards.py"), ""),
        Template::Agent => {
            (files!("pipelines/starters/agent": "pipeline.toml", "agent.py", "tools.json"), "  pip install openai\n")
        }
        Template::Verifiers => {
            (files!("pipelines/starters/verifiers": "pipeline.toml", "desk.py"), "  pip install 'verifiers>=0.4' uv\n")
        }
        Template::Openenv => {
            (files!("pipelines/starters/openenv": "pipeline.toml", "game.py"), "  pip install openenv\n")
        }
    };
    // These two make their own tasks.
    if !matches!(template, Template::Verifiers | Template::Openenv) {
        files.extend(files!("data/refund-desk": "tasks.jsonl", "orders.csv", "demonstrations.jsonl"));
    }
    if let Some((name, _)) = files.iter().find(|(name, _)| Path::new(name).symlink_metadata().is_ok()) {
        refuse!("{name} already exists here, and nothing was written; run this in an empty folder");
    }
    let written = files.iter().try_for_each(|(name, text)| std::fs::write(name, text).blame(name));
    written.inspect_err(|_| files.iter().for_each(|(name, _)| _ = std::fs::remove_file(name)))?;
    let names = Vec::from_iter(files.iter().map(|(name, _)| *name)).join(", ");
    Ok(writeln!(out, "Wrote {names}. To train:\n\n{first}  rollbook run pipeline.toml")?)
}
