//! `rollbook export`.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rollbook_core::BlameInput;
use rollbook_pipeline::{Progress, export_policy, export_rollouts};

use crate::args::{SelectionArgs, StoreArg};

#[derive(clap::Args)]
pub(crate) struct ExportArgs {
    #[command(flatten)]
    store: StoreArg,
    #[command(flatten)]
    selection: SelectionArgs,
    /// Write only `messages` and `tools`, for services that refuse other fields
    #[arg(long)]
    bare: bool,
    /// Export this policy and no rollouts: RUN@STEP, RUN@sft, or RUN for its best
    #[arg(long, value_name = "RUN@STEP", requires = "output", conflicts_with_all = ["run", "steps", "filter", "bare"])]
    policy: Option<String>,
    /// Merge the policy's adapter into its base model
    #[arg(long, requires = "policy")]
    merged: bool,
    /// The file for rollouts [default: standard output], or a new folder for a policy
    #[arg(long, short, value_name = "PATH")]
    output: Option<PathBuf>,
}

pub(crate) fn run(args: ExportArgs, progress: &dyn Progress, out: &mut impl Write) -> Result<()> {
    let store = args.store.open()?;
    let selection = args.selection.into();
    let Some(path) = &args.output else { return export_rollouts(&store, &selection, args.bare, out).map(drop) };
    let what = match &args.policy {
        Some(policy) => export_policy(&store, policy, args.merged, path, progress)?,
        None => {
            // Written beside its place and then moved, so that a failure leaves no half of a file.
            let create = |partial: &std::path::Path| std::fs::File::create_new(partial);
            let mut file = tempfile::Builder::new()
                .make_in(std::path::absolute(path)?.with_file_name(""), create)
                .blame(path.display())?;
            let mut writer = BufWriter::new(file.as_file_mut());
            let written = export_rollouts(&store, &selection, args.bare, &mut writer)
                .and_then(|count| Ok(writer.flush().map(|()| count)?));
            let count = written.with_context(|| format!("nothing was written to {}", path.display()))?;
            drop(writer);
            file.persist(path).map_err(|error| error.error).blame(path.display())?;
            format!("{count} rollouts")
        }
    };
    progress.note(&format!("wrote {what} to {}", path.display()));
    Ok(())
}
