//! `bench`: how fast a pipeline's model samples, trains and takes whole steps, on a store of its own.

use anyhow::Result;
use rollbook_bench::{Subject, Timing, Work, median_of, pipeline_of};
use rollbook_core::{Progress, refuse};
use rollbook_journal::Stage;
use rollbook_store::Store;
use rollbook_train::{Gap, Job, Loss, Objective, Placement};

use crate::file::Pipeline;
use crate::run::Run;
use crate::stop::Stop;

/// A pipeline on a temporary store.
pub struct Bench<'a> {
    run: Run<'a>,
    _folder: tempfile::TempDir,
}

impl<'a> Bench<'a> {
    /// `overrides` are as for [`Pipeline::read`].
    pub fn new(subject: &Subject, overrides: &[String], progress: &'a dyn Progress) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut pipeline = Pipeline::read(&pipeline_of(subject, folder.path())?, overrides)?;
        pipeline.settings.train.steps = usize::MAX;
        if pipeline.settings.from.adapter.is_some() {
            pipeline.settings.sft.demonstrations = None;
            pipeline.scripts.sft = None;
        }
        let store = Store::create(&folder.path().join("store"))?;
        Ok(Self { run: Run::open(pipeline, store, Stop::default(), progress)?, _folder: folder })
    }

    /// Measures how far the device is from burn's own operations on the CPU, in f32.
    pub fn verify(&self) -> Result<(Placement, [Gap; 3])> {
        self.verify_on(256)
    }

    /// Does the same on this many tokens. Above 2,048 the reference runs on the device too.
    pub fn verify_on(&self, tokens: usize) -> Result<(Placement, [Gap; 3])> {
        let settings = self.run.context.settings();
        let files = self.run.context.model_files(&self.run.journal)?;
        let most = files.config.context_length.max(256);
        if !(256..=most).contains(&tokens) {
            refuse!("this model can be verified on 256 to {most} tokens, and not on {tokens}");
        }
        settings.hardware(0).verify(files, Job { tokens, ..settings.job(files.config.context_length) })
    }

    /// Does `work` once to warm up, and then `repeats` times.
    pub fn time(&mut self, work: &Work, repeats: usize) -> Result<Timing> {
        let timing = match work {
            Work::Step => self.time_steps(repeats)?,
            _ => self.time_model(work, repeats)?,
        };
        Ok(Timing { gpu_bytes: self.run.context.settings().model.device.gpu_memory(), ..timing })
    }

    fn time_steps(&mut self, repeats: usize) -> Result<Timing> {
        let run = &mut self.run;
        run.stage(Stage::Prepare)?;
        run.stage(Stage::Sft)?;
        let median = median_of(&Work::Step, repeats, run.context.progress, || {
            run.rl_step()?;
            Ok(std::mem::take(&mut run.learner.effort))
        })?;
        let learner = run.learner.for_sampling(&run.context, &run.journal, run.journal.latest_policy())?;
        Ok(median.timing(&Work::Step, learner.placement()))
    }

    fn time_model(&self, work: &Work, repeats: usize) -> Result<Timing> {
        let context = &self.run.context;
        let settings = context.settings();
        let files = context.model_files(&self.run.journal)?;
        let workload = work.load(&files.config)?;
        let token_budget = settings.optimizer.micro_batch_tokens;
        let job = Job { tokens: workload.longest_pass(token_budget), ..settings.job(files.config.context_length) };
        let mut learner = settings.hardware(0).load(files, job)?;
        learner.reset(settings.model.lora(), settings.seed);
        let objective = Objective::Rl(Loss { kl: None, ..settings.loss() });
        let adamw = settings.adamw(settings.train.learning_rate);
        let median =
            median_of(work, repeats, context.progress, || workload.run(&mut *learner, objective, token_budget, adamw))?;
        Ok(median.timing(work, learner.placement()))
    }
}
