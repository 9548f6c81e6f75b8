//! `rollbook serve`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use rollbook_core::refuse;
use rollbook_pipeline::{Pipeline, Serve, Stage, Stop};
use signal_hook::consts::SIGTERM;

use crate::args::{PipelineArgs, StoreArg, text_override};
use crate::progress::Console;
use crate::stages;

const KEY_VARIABLE: &str = "ROLLBOOK_API_KEY";

#[derive(clap::Args)]
pub(crate) struct ServeArgs {
    /// A pipeline with an [agent]. This samples and evaluates it on its schedule; run the other stages beside it
    #[arg(required_unless_present = "policy")]
    pub pipeline: Option<PathBuf>,
    /// Only answer, as RUN@STEP or as a run's best policy. The key is $ROLLBOOK_API_KEY, or else a new one is printed
    #[arg(long, value_name = "RUN@STEP", conflicts_with_all = ["pipeline", "set"])]
    policy: Option<String>,
    /// Where to listen [default: the pipeline's agent.listen, or 127.0.0.1:8000 for a policy]
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<String>,
    #[command(flatten)]
    store: StoreArg,
    /// Override one key of the pipeline file
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

pub(crate) fn run(args: ServeArgs, console: &Console, out: &mut impl Write) -> Result<()> {
    let ServeArgs { pipeline, policy, listen, store, mut set } = args;
    if let Some(pipeline) = pipeline {
        set.extend(listen.map(|listen| text_override("agent.listen", &listen)));
        if !Pipeline::read(&pipeline, &set)?.has_agent() {
            refuse!(
                "{} has no [agent] to be the gateway for; to serve a trained policy, pass --policy RUN@STEP",
                pipeline.display()
            );
        }
        let args = PipelineArgs::new(pipeline, store, set);
        return stages::schedule(&args, &[Stage::Rollout, Stage::Eval], None, None, console, out);
    }
    let given = std::env::var(KEY_VARIABLE).ok().filter(|key| !key.trim().is_empty());
    let stop = Stop::default();
    let token = given.as_deref().map_or_else(|| uuid::Uuid::new_v4().simple().to_string(), |key| key.trim().to_owned());
    signal_hook::flag::register(SIGTERM, stop.flag.clone())?;
    let serve = Serve {
        policy: &policy.unwrap_or_default(),
        listen: listen.as_deref().unwrap_or("127.0.0.1:8000"),
        token: &token,
    };
    serve.run(&store.open()?, &stop, console, |version, address| {
        let key = if given.is_some() { format!("${KEY_VARIABLE}") } else { token.clone() };
        writeln!(out, "# Serving {version}\nexport OPENAI_BASE_URL=http://{address}/v1 OPENAI_API_KEY={key}")?;
        writeln!(
            out,
            "export ANTHROPIC_BASE_URL=http://{address} ANTHROPIC_API_KEY={key} OPENAI_AGENTS_DISABLE_TRACING=1"
        )?;
        Ok(out.flush()?)
    })
}
