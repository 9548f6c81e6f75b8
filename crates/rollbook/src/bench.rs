//! `rollbook bench`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use rollbook_core::BlameInput;
use rollbook_pipeline::{Bench, Gap, Native, Progress, Subject, Timing, Work};
use rollbook_store::Store;
use serde_json::json;

use crate::allocator::peak_memory;
use crate::args::{ReportFormat, text_override};

#[derive(clap::Args)]
pub(crate) struct BenchArgs {
    /// A pipeline's TOML file. It runs on a temporary store
    #[arg(group = "subject")]
    pipeline: Option<PathBuf>,
    /// A model on the hub or in a folder, on made-up tasks
    #[arg(long, group = "subject", value_name = "NAME")]
    model: Option<String>,
    /// Random weights: tiny, smollm2-135m, qwen3-0.6b, qwen3-4b, qwen3-8b, qwen3.5-0.8b or gpt-oss-20b
    #[arg(long, group = "subject", value_name = "NAME", default_value = "smollm2-135m")]
    shape: String,
    /// auto, cpu or cuda, in place of model.device
    #[arg(long, value_parser = ["auto", "cpu", "cuda"], hide_possible_values = true)]
    device: Option<String>,
    /// Override one key of the pipeline, as in --set model.precision=f32
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Take steps from the PEFT adapter in this folder, with no warm-up
    #[arg(long, value_name = "FOLDER")]
    from: Option<PathBuf>,
    /// Time each work this often, after once to warm up, and report the median
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..=1000))]
    repeats: u16,
    /// How to print the results
    #[arg(long, value_enum, default_value_t = ReportFormat::Table)]
    format: ReportFormat,
    /// Time nothing: check log-probabilities and gradients against burn's own operations on the CPU
    #[arg(long, conflicts_with = "Works")]
    verify: bool,
    /// Verify on this many tokens. Above 2048, burn's operations run on the device, in f32
    #[arg(long, value_name = "N", requires = "verify")]
    tokens: Option<usize>,
    /// Time nothing: write a made-up run into --store, with groups of 8, as in 977x128 for a million rollouts
    #[arg(long, value_name = "STEPSxGROUPS", value_parser = shape, requires = "store", conflicts_with_all = ["Works", "verify"])]
    generate: Option<[usize; 2]>,
    /// The store for --generate
    #[arg(long, requires = "generate")]
    store: Option<PathBuf>,
    /// A new file that gets the generated rollouts too
    #[arg(long, value_name = "FILE", requires = "generate")]
    jsonl: Option<PathBuf>,
    #[command(flatten)]
    works: Works,
}

#[derive(clap::Args)]
#[command(next_help_heading = "What to time [default: --train 4x256 --decode 32x64 --step]")]
struct Works {
    /// An update on sequences that share nothing
    #[arg(long, value_name = "SEQUENCESxTOKENS", value_parser = shape)]
    train: Vec<[usize; 2]>,
    /// An update on the episodes in a file
    #[arg(long, value_name = "FILE")]
    batch: Vec<PathBuf>,
    /// Sampling sequences that share nothing
    #[arg(long, value_name = "SEQUENCESxTOKENS", value_parser = shape)]
    decode: Vec<[usize; 2]>,
    /// A whole RL step, through the store
    #[arg(long)]
    step: bool,
}

fn shape(text: &str) -> Result<[usize; 2], &'static str> {
    let count = |text: &str, least| text.trim().parse().ok().filter(|count| (least..=1 << 24).contains(count));
    let counts = text
        .split_once(['x', 'X', '×'])
        .and_then(|(sequences, tokens)| Some([count(sequences, 1)?, count(tokens, 2)?]));
    counts.ok_or("write it as in 4x256, with at least 2 after the x")
}

impl Works {
    fn list(self) -> Vec<Work> {
        let updates = self.train.into_iter().map(Work::Train).chain(self.batch.into_iter().map(Work::Batch));
        let works = Vec::from_iter(
            updates.chain(self.decode.into_iter().map(Work::Decode)).chain(self.step.then_some(Work::Step)),
        );
        if works.is_empty() { vec![Work::Train([4, 256]), Work::Decode([32, 64]), Work::Step] } else { works }
    }
}

pub(crate) fn run(args: BenchArgs, progress: &dyn Progress, out: &mut impl Write) -> Result<()> {
    let BenchArgs {
        pipeline,
        model,
        shape,
        device,
        mut set,
        from,
        repeats,
        format,
        verify,
        tokens,
        generate,
        store,
        jsonl,
        works,
    } = args;
    if let Some((size, store)) = generate.zip(store) {
        let mut file = jsonl.map(|path| std::fs::File::create_new(&path).blame(path.display())).transpose()?;
        return rollbook_pipeline::generate(
            &Store::create(&store)?,
            size,
            file.as_mut().map(|file| file as _),
            progress,
        );
    }
    set.extend(device.map(|device| text_override("model.device", &device)));
    set.extend(
        from.map(std::path::absolute).transpose()?.map(|path| text_override("from.adapter", &path.to_string_lossy())),
    );
    let subject = pipeline.map(Subject::Pipeline).or(model.map(Subject::Model)).unwrap_or(Subject::Shape(shape));
    let mut bench = Bench::new(&subject, &set, progress)?;
    if verify {
        return print_gaps(&bench, tokens, format, out);
    }
    let mut rows = Vec::new();
    for work in works.list() {
        rows.push((bench.time(&work, repeats.into())?, peak_memory()));
    }
    match format {
        ReportFormat::Table => print_table(&rows, repeats, out),
        ReportFormat::Json => {
            let rows = rows.into_iter().map(|(timing, peak)| {
                let mut row = json!(timing);
                row["peak_bytes"] = peak.into();
                row["arithmetic_limit"] =
                    timing.gpu_bytes.is_none().then(|| Native::arithmetic_limit(timing.precision)).into();
                row
            });
            Ok(writeln!(out, "{}", serde_json::Value::from_iter(rows))?)
        }
    }
}

fn print_table(rows: &[(Timing, usize)], repeats: u16, out: &mut impl Write) -> Result<()> {
    let width = rows.iter().map(|(timing, _)| timing.work.len()).max().unwrap_or(0);
    writeln!(out, "On {}, in {}; the median of {repeats}.\n", rows[0].0.device, rows[0].0.precision)?;
    writeln!(out, "{:width$}           rollout tokens     sampled tokens    computed tokens   memory, GB", "")?;
    writeln!(out, "{:width$}  seconds{}   peak  estimate", "", "    count  a second".repeat(3))?;
    for (timing, peak) in rows {
        write!(out, "{:width$} {:8.2}", timing.work, timing.seconds)?;
        for count in [timing.rollout_tokens, timing.sampled_tokens, timing.computed_tokens] {
            write!(out, " {count:8} {:9.0}", count as f64 / timing.seconds)?;
        }
        let [peak, estimate] =
            [timing.gpu_bytes.unwrap_or(*peak), timing.estimated_bytes].map(|bytes| bytes as f64 / 1e9);
        writeln!(out, " {peak:6.1} {estimate:9.1}")?;
    }
    for share in rows.iter().filter_map(|(timing, _)| timing.store_share) {
        writeln!(out, "\nParquet, SQL, checkpoints and commits take {:.1}% of a step.", 100.0 * share)?;
    }
    Ok(())
}

fn print_gaps(bench: &Bench<'_>, tokens: Option<usize>, format: ReportFormat, out: &mut impl Write) -> Result<()> {
    let (placement, gaps) = tokens.map_or_else(|| bench.verify(), |tokens| bench.verify_on(tokens))?;
    match format {
        ReportFormat::Table => {
            writeln!(out, "On {}, in {}.\n\n       gap  tolerance", placement.device, placement.precision)?;
            gaps.iter()
                .try_for_each(|Gap { name, value, tolerance }| writeln!(out, "{value:10.1e} {tolerance:10}  {name}"))?;
        }
        ReportFormat::Json => {
            let rows =
                gaps.map(|Gap { name, value, tolerance }| json!({"name": name, "gap": value, "tolerance": tolerance}));
            writeln!(out, "{}", json!(rows))?;
        }
    }
    out.flush()?;
    ensure!(
        gaps.iter().all(|gap| gap.value <= gap.tolerance),
        "{} differs by more than rounding explains",
        placement.device
    );
    Ok(())
}
