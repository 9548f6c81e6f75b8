//! The command line.

use std::path::{Path, PathBuf};

use clap::{Parser, Subcommand, ValueEnum};
use rollbook_pipeline::DEFAULT_STORE;

/// Trains multi-turn, tool-using LLM agents with reinforcement learning, as a batch pipeline over Parquet.
#[derive(Parser)]
#[command(name = "rollbook", version, after_help = "Exit codes: 0 done, 1 failed, 2 bad usage or input.")]
pub(crate) struct Args {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the whole loop; run it again and it resumes
    Run {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// Stop after this RL step, in place of train.steps
        #[arg(long, value_name = "N")]
        steps: Option<usize>,
    },
    /// Store the tasks and demonstrations, and pin the model
    Prepare(PipelineArgs),
    /// Warm the model up on the demonstrations
    Sft(PipelineArgs),
    /// Sample the next RL step
    Rollout(PipelineArgs),
    /// Score the sampled steps with the reward
    Score(PipelineArgs),
    /// Compute the advantages of the scored steps
    Advantage(PipelineArgs),
    /// Train on the steps that have advantages
    Train(PipelineArgs),
    /// Measure success on held-out tasks, for the policies that are due
    Eval(PipelineArgs),
    /// Query the store, read-only
    Sql {
        #[command(flatten)]
        store: StoreArg,
        /// One SQL query; without it, the query is read from standard input
        #[arg(allow_hyphen_values = true)]
        query: Option<String>,
        /// How to print the rows
        #[arg(long, value_enum, default_value_t = Format::Table)]
        format: Format,
    },
    /// Say where each run stands
    Status {
        #[command(flatten)]
        store: StoreArg,
    },
    /// Print one episode, turn by turn, with its rewards
    Show {
        #[command(flatten)]
        store: StoreArg,
        /// From the table `rollouts`; without it, one from the latest step
        rollout_id: Option<String>,
    },
}

#[derive(clap::Args)]
pub(crate) struct PipelineArgs {
    /// The pipeline's TOML file
    pub pipeline: PathBuf,
    #[command(flatten)]
    pub store: StoreArg,
    /// Override one key of the file, as in --set train.steps=10
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

#[derive(clap::Args)]
pub(crate) struct StoreArg {
    /// The store's folder [default: the pipeline's `store`, then $ROLLBOOK_STORE, then ./rollbook-store]
    #[arg(long, value_name = "FOLDER")]
    store: Option<PathBuf>,
}

impl StoreArg {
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
