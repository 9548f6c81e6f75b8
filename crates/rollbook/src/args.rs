//! The command line.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand, ValueEnum};
use rollbook_pipeline::{DEFAULT_STORE, Selection, Stage};
use rollbook_store::Store;
use serde::de::DeserializeOwned;

use crate::bench::BenchArgs;
use crate::cluster::{ClusterArg, Role};
use crate::export::ExportArgs;
use crate::findings::{DiagnoseArgs, MlflowArgs};
use crate::import::ImportArgs;
use crate::init::Template;
use crate::rescore::RescoreArgs;
use crate::serve::ServeArgs;
use crate::variables;

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 bad usage or input, 3 a check or a gate found a problem.";

/// Trains multi-turn, tool-using LLM agents with reinforcement learning, as a batch pipeline over Parquet.
#[derive(Parser)]
#[command(
    name = "rollbook",
    version,
    after_help = EXIT_CODES,
    after_long_help = format!("{EXIT_CODES}\n\n{}", variables::help())
)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub command: Command,
    /// Log each stage, update and commit to standard error; twice, each query too
    #[arg(short, long, global = true, action = clap::ArgAction::Count, display_order = 1000)]
    pub verbose: u8,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Write a small working project into this folder
    Init {
        /// Where its tools are: in the pipeline file, on an MCP server, in your own agent, in Python, or in a verifiers or OpenEnv environment
        #[arg(long, value_enum, default_value_t = Template::Tools)]
        template: Template,
    },
    /// Run the whole loop; run it again and it resumes
    Run {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// Stop after this RL step, in place of train.steps
        #[arg(long, value_name = "N")]
        steps: Option<usize>,
        #[command(flatten)]
        time: TimeArg,
    },
    /// Call each stage on its own cron line or interval, side by side, until the run is finished
    Schedule {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// Only these stages, as in rollout,eval
        #[arg(long, value_name = "STAGE", value_delimiter = ',', value_parser = word::<Stage>)]
        stages: Vec<Stage>,
        /// Stop after this RL step, in place of train.steps
        #[arg(long, value_name = "N")]
        steps: Option<usize>,
        #[command(flatten)]
        time: TimeArg,
    },
    /// Store the tasks and demonstrations, and pin the model
    Prepare(PipelineArgs),
    /// Warm the model up on the demonstrations
    Sft(PipelineArgs),
    /// Sample the next RL step
    Rollout(PipelineArgs),
    /// Score the sampled steps with the reward
    Score(SqlStageArgs),
    /// Compute the advantages of the scored steps
    Advantage(SqlStageArgs),
    /// Train on the steps that have advantages
    Train(PipelineArgs),
    /// Measure success on held-out tasks, for the policies that are due
    Eval {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// Evaluate this policy instead, on both splits: a step, best, sft or base
        #[arg(long, value_name = "STEP")]
        policy: Option<String>,
    },
    /// Is this worth training? Check the tools, the prompt and the baseline, and probe the reward
    Check {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// How to print the results
        #[arg(long, value_enum, default_value_t = ReportFormat::Table)]
        format: ReportFormat,
    },
    /// Audit the reward, and say what is going wrong in a run
    Diagnose(DiagnoseArgs),
    /// Write one HTML file of findings, curves and transcripts
    Report {
        #[command(flatten)]
        store: StoreArg,
        /// Only this run; can be repeated
        #[arg(long, value_name = "NAME")]
        run: Vec<String>,
        /// The file to write
        #[arg(short, long, value_name = "FILE", default_value = "report.html")]
        output: PathBuf,
    },
    /// Serve a viewer of every run and rollout, which follows runs as they train
    Ui {
        #[command(flatten)]
        store: StoreArg,
        /// The port on 127.0.0.1; 0 is any that is free
        #[arg(long, default_value_t = 8642)]
        port: u16,
        /// The time that a query or a reward typed into the viewer may take
        #[arg(long, value_name = "TIME", default_value = "1m", value_parser = humantime::parse_duration)]
        max_query_time: Duration,
    },
    /// Record that a policy is fit to ship, unless a gate is open
    Promote {
        #[command(flatten)]
        store: StoreArg,
        /// RUN@STEP, or a run for its best policy
        policy: String,
    },
    /// Send to MLflow whatever it lacks of the store's runs
    Mlflow(MlflowArgs),
    /// Write the metrics that a folder lacks, as TensorBoard's event files
    Tensorboard {
        #[command(flatten)]
        store: StoreArg,
        /// Each run gets a folder within this one
        #[arg(long, value_name = "FOLDER")]
        logdir: PathBuf,
        /// Only this run; can be repeated
        #[arg(long, value_name = "NAME")]
        run: Vec<String>,
    },
    /// Be the gateway, in OpenAI's and Anthropic's protocols: for a pipeline's agent while it is trained, or for a stored policy
    Serve(ServeArgs),
    /// Compare two policies on the held-out tasks that both attempted, with a paired interval
    Compare {
        #[command(flatten)]
        store: StoreArg,
        /// RUN@STEP, RUN@sft, RUN@base, or a run: its best policy, or its imported rollouts
        a: String,
        /// The other policy or run. The difference is its success less that of the first
        b: String,
        /// How to print the comparison
        #[arg(long, value_enum, default_value_t = ReportFormat::Table)]
        format: ReportFormat,
    },
    /// Add other tools' logs to the store, as a run
    Import(ImportArgs),
    /// Query the store, read-only; with no query, open a shell
    Sql {
        #[command(flatten)]
        store: StoreArg,
        /// SQL, a .sql file, or one of pass_rates, trained_on and learned_from. Without it, queries are read from standard input
        #[arg(allow_hyphen_values = true)]
        query: Option<String>,
        /// How to print the rows
        #[arg(long, value_enum, default_value_t = Format::Table)]
        format: Format,
        /// The value of `$name` in the query
        #[arg(long, value_name = "NAME=VALUE")]
        param: Vec<String>,
        /// Stop each query after this many rows
        #[arg(long, value_name = "N")]
        max_rows: Option<usize>,
        #[command(flatten)]
        cluster: ClusterArg,
    },
    /// Score stored rollouts with a new reward, and see what it would have taught
    Rescore(RescoreArgs),
    /// Write rollouts as OpenAI chat JSONL, or a policy as an adapter or a model
    Export(ExportArgs),
    /// Measure sampling, training and whole steps, or check a device's arithmetic
    Bench(BenchArgs),
    /// Say where each run stands: each stage's backlog, last success and last error
    Status {
        #[command(flatten)]
        store: StoreArg,
        /// Only this run, with how it has changed since it began
        #[arg(long, value_name = "NAME")]
        run: Option<String>,
        /// How to print it
        #[arg(long, value_enum, default_value_t = ReportFormat::Table)]
        format: ReportFormat,
    },
    /// Print one episode, turn by turn, with its rewards
    Show {
        #[command(flatten)]
        store: StoreArg,
        /// From the table `rollouts`; without it, one from the latest step
        rollout_id: Option<String>,
    },
    /// Copy each table's many small files into a few large ones, which queries then read
    Compact(StoreArg),
    /// Delete what killed stages left uncommitted
    Clean {
        #[command(flatten)]
        store: StoreArg,
        /// Only what has not been written to for this long
        #[arg(long, value_name = "TIME", default_value = "1day", value_parser = humantime::parse_duration)]
        older_than: Duration,
    },
    /// Say what deleting a run would remove; with --yes, delete it
    Delete {
        #[command(flatten)]
        store: StoreArg,
        /// The run
        run: String,
        /// Delete it, which cannot be undone
        #[arg(long)]
        yes: bool,
        /// Delete nothing, as without --yes
        #[arg(long, conflicts_with = "yes")]
        dry_run: bool,
    },
    /// Read every file, and name those that are missing or damaged
    Verify(StoreArg),
    /// Be part of a cluster that runs SQL over one store
    #[command(subcommand)]
    Cluster(Role),
    /// Print a script that completes commands and flags in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(clap::Args)]
pub(crate) struct SqlStageArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    #[command(flatten)]
    cluster: ClusterArg,
}

impl SqlStageArgs {
    pub(crate) fn connect(self) -> Result<PipelineArgs> {
        self.cluster.connect().map(|()| self.pipeline)
    }
}

#[derive(clap::Args)]
pub(crate) struct PipelineArgs {
    /// The pipeline's TOML file
    pub pipeline: PathBuf,
    #[command(flatten)]
    pub store: StoreArg,
    /// Override one key of the file, as in --set train.steps=10
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Fork from a stored policy, as RUN@STEP, or start from the PEFT adapter in a folder
    #[arg(long, value_name = "RUN@STEP|FOLDER")]
    from: Option<String>,
    /// Start a fork without its parent's optimizer state
    #[arg(long, requires = "from")]
    fresh_optimizer: bool,
    /// Continue training although the reward has changed
    #[arg(long)]
    pub accept_reward: bool,
    /// Replace the run's evaluation with the pipeline's, and score the stored held-out rollouts again
    #[arg(long)]
    pub accept_evaluation: bool,
    /// Close the gate of this rule, for the rest of the run
    #[arg(long, value_name = "RULE")]
    pub acknowledge: Vec<String>,
}

impl PipelineArgs {
    pub(crate) fn new(pipeline: PathBuf, store: StoreArg, set: Vec<String>) -> Self {
        Self {
            pipeline,
            store,
            set,
            from: None,
            fresh_optimizer: false,
            accept_reward: false,
            accept_evaluation: false,
            acknowledge: Vec::new(),
        }
    }

    /// The flags, as keys of the pipeline file.
    pub(crate) fn overrides(&self) -> Result<Vec<String>> {
        let mut overrides = self.set.clone();
        if let Some(from) = &self.from {
            let (key, value) = match Path::new(from).is_dir() && !from.contains('@') {
                true => ("from.adapter", std::path::absolute(from)?.display().to_string()),
                false => ("from.policy", from.clone()),
            };
            overrides.push(text_override(key, &value));
        }
        overrides.extend(self.fresh_optimizer.then(|| "from.optimizer=false".to_owned()));
        Ok(overrides)
    }
}

#[derive(clap::Args)]
pub(crate) struct TimeArg {
    /// Begin no more work after this long, as in 8h or 90m
    #[arg(long = "for", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub limit: Option<Duration>,
}

/// One of an enum's values, as a pipeline file spells it.
pub(crate) fn word<T: DeserializeOwned>(word: &str) -> serde_json::Result<T> {
    serde_json::from_value(word.into())
}

/// Quoted, so that the value stays text.
pub(crate) fn text_override(key: &str, value: &str) -> String {
    format!("{key}={}", serde_json::Value::from(value))
}

#[derive(clap::Args)]
pub(crate) struct SelectionArgs {
    /// Only this run; can be repeated
    #[arg(long, value_name = "NAME")]
    run: Vec<String>,
    /// Only these steps, as in 7, 10-20 or 10-
    #[arg(long, value_name = "FIRST-LAST", value_parser = step_range)]
    steps: Option<RangeInclusive<usize>>,
    /// Only rollouts that meet a SQL condition, or that a query or a .sql file selects by `rollout_id`
    #[arg(long = "where", value_name = "SQL", allow_hyphen_values = true)]
    filter: Option<String>,
}

impl From<SelectionArgs> for Selection {
    fn from(SelectionArgs { run, steps, filter }: SelectionArgs) -> Self {
        Self { runs: run, steps, filter }
    }
}

fn step_range(text: &str) -> Result<RangeInclusive<usize>, &'static str> {
    let text = text.replace("..", "-");
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    let end = |text: &str, open| if text.trim().is_empty() { Some(open) } else { text.trim().parse().ok() };
    let range = end(first, 0).zip(end(last, usize::MAX)).map(|(first, last)| first..=last);
    range.filter(|range| !range.is_empty()).ok_or("write a step, or the first and the last as in 10-20")
}

#[derive(clap::Args)]
pub(crate) struct StoreArg {
    /// A folder, or an s3://, gs:// or az:// URL [default: the pipeline's `store`, then $ROLLBOOK_STORE, then ./rollbook-store]
    #[arg(long, value_name = "STORE")]
    store: Option<PathBuf>,
}

impl StoreArg {
    pub(crate) fn open(&self) -> Result<Store> {
        Store::open(&self.location(None))
    }

    pub(crate) fn location(&self, of_pipeline: Option<&Path>) -> PathBuf {
        let of_environment = std::env::var_os("ROLLBOOK_STORE").filter(|value| !value.is_empty()).map(PathBuf::from);
        self.store
            .clone()
            .or(of_pipeline.map(Path::to_owned))
            .or(of_environment)
            .unwrap_or_else(|| DEFAULT_STORE.into())
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Format {
    Table,
    Csv,
    Json,
    Parquet,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum ReportFormat {
    Table,
    Json,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_in_the_manual_is_one_that_exists() {
        let blocks =
            crate::support::code_blocks().into_iter().filter(|(language, _)| ["sh", "console"].contains(&&**language));
        let text = blocks.map(|(_, text)| text.replace("\\\n", "") + "\n").collect::<String>();
        let commands =
            Vec::from_iter(text.lines().filter_map(|line| line.trim_start_matches("$ ").strip_prefix("rollbook ")));
        for command in &commands {
            // What stands in quotes is one word, and what follows a comment or a redirection is the shell's.
            let plain: String = command
                .split('"')
                .enumerate()
                .map(|(index, part)| if index % 2 == 0 { part } else { "text" })
                .collect();
            let words = plain.split_whitespace().take_while(|word| !word.starts_with(['#', '>', '&', '|']));
            if let Err(error) = Args::try_parse_from(["rollbook"].into_iter().chain(words)) {
                panic!("{command}: {error}");
            }
        }
        assert!(commands.len() > 30);
    }
}
