//! `rollbook import`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use rollbook_pipeline::{Format, Import, ImportCounts, Layout, Progress};

use crate::args::StoreArg;

#[derive(clap::Args)]
pub(crate) struct ImportArgs {
    /// Files, folders or globs of JSON, JSONL (which may be gzipped), Parquet or Inspect's .eval
    #[arg(required = true, value_name = "FILE")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    store: StoreArg,
    /// The run that gets the rollouts
    #[arg(long, value_name = "NAME")]
    run: String,
    /// verl, trl, prime-rl, verifiers, art, responses, inspect, otel, langfuse, openai, anthropic, bedrock, eval-protocol,
    /// tau-bench, tau2-bench, atif, swe-agent or mini-swe-agent [default: recognised from the content]
    #[arg(long, value_name = "FORMAT")]
    from: Option<Format>,
    /// Leave out the records that cannot be read, and import the rest
    #[arg(long)]
    skip_bad: bool,
    /// The tokenizer.json of the token ids in the logs, for `decode_tokens`
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    places: Places,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Where things are in a home-made format, as paths such as `trace.messages`")]
struct Places {
    /// The list of records, within the file's object
    #[arg(long, value_name = "PATH")]
    records_at: Option<String>,
    /// The list of messages, within a record
    #[arg(long, value_name = "PATH")]
    messages_at: Option<String>,
    /// The task's id
    #[arg(long, value_name = "PATH")]
    task_id_at: Option<String>,
    /// The expected answer
    #[arg(long, value_name = "PATH")]
    expected_at: Option<String>,
    /// The reward, or the name of one of its components
    #[arg(long, value_name = "PATH")]
    reward_at: Option<String>,
    /// What to divide the reward by
    #[arg(long, value_name = "PATH")]
    max_reward_at: Option<String>,
    /// The training step
    #[arg(long, value_name = "PATH")]
    step_at: Option<String>,
    /// The group's id
    #[arg(long, value_name = "PATH")]
    group_at: Option<String>,
}

pub(crate) fn run(args: ImportArgs, progress: &dyn Progress, out: &mut impl Write) -> Result<()> {
    let ImportArgs { paths, store, run, from, skip_bad, tokenizer, places } = args;
    let Places { records_at, messages_at, task_id_at, expected_at, reward_at, max_reward_at, step_at, group_at } =
        places;
    let layout = Layout {
        format: from,
        records_at,
        messages_at,
        task_id_at,
        expected_at,
        reward_at,
        max_reward_at,
        step_at,
        group_at,
    };
    let import = Import { paths, run, layout, skip_bad, tokenizer };
    let ImportCounts { rollouts, groups, messages, calls, rewarded, with_logprobs, known, bad } =
        import.run(&store.location(None), progress)?;
    if rollouts > 0 {
        writeln!(
            out,
            "Imported {rollouts} rollouts of {groups} tasks into the run `{}`, with {messages} messages and {calls} tool calls.",
            import.run
        )?;
        writeln!(
            out,
            "{rewarded} have a score, stored as the reward `imported`; {with_logprobs} have log-probabilities."
        )?;
    }
    if known > 0 {
        writeln!(
            out,
            "{known} records were already in the run. To read them again with other options, use another --run."
        )?;
    }
    if bad > 0 {
        writeln!(out, "{bad} bad records were left out.")?;
    }
    Ok(())
}
