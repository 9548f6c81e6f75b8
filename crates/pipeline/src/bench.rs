//! `bench`: how fast a model samples, trains and takes whole steps, on a store of its own.

use std::time::Instant;

use anyhow::Result;
use rollbook_bench::{Effort, Subject, Timing, Work, pipeline_of};
use rollbook_core::{Progress, refuse};
use rollbook_journal::Stage;
use rollbook_model::Lora;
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
        let settings = &mut pipeline.settings;
        settings.train.steps = usize::MAX;
        if settings.from.adapter.is_some() {
            (settings.sft.demonstrations, pipeline.scripts.sft) = (None, None);
        }
        Ok(Self {
            run: Run::open(pipeline, Store::create(&folder.path().join("store"))?, Stop::default(), progress)?,
            _folder: folder,
        })
    }

    /// How far the device is from burn's own operations on the CPU, in f32.
    pub fn verify(&self) -> Result<(Placement, [Gap; 3])> {
        self.verify_on(256)
    }

    /// The same, on this many tokens. Above 2,048 the reference runs on the device too.
    pub fn verify_on(&self, tokens: usize) -> Result<(Placement, [Gap; 3])> {
        let files = self.run.model_files()?;
        let most = files.config.context_length.max(256);
        if !(256..=most).contains(&tokens) {
            refuse!("this model can be verified on 256 to {most} tokens, and not on {tokens}");
        }
        self.run.hardware().verify(files, Job { tokens, ..self.run.job()? })
    }

    /// Does `work` once to warm up, and then `repeats` times.
    pub fn time(&mut self, work: &Work, repeats: usize) -> Result<Timing> {
        let (progress, name) = (self.run.progress, work.name());
        let repeat = |once: &mut dyn FnMut() -> Result<Effort>| {
            let mut runs = Vec::new();
            for done in 0..=repeats.max(1) {
                progress.advance(&name, done as u64, repeats as u64 + 1);
                let (started, effort) = (Instant::now(), once()?);
                runs.extend((done > 0).then(|| (started.elapsed().as_secs_f64(), effort)));
            }
            progress.advance(&name, 1, 1);
            runs.sort_by(|a, b| a.0.total_cmp(&b.0));
            anyhow::Ok(runs[runs.len() / 2])
        };
        let (run, placement, (seconds, effort));
        if let Work::Step = work {
            self.run.stage(Stage::Prepare)?;
            self.run.stage(Stage::Sft)?;
            (seconds, effort) = repeat(&mut || self.run.step().map(|()| self.run.resources.effort.take()))?;
            run = &self.run;
            placement = run.learner(run.ledger.latest_policy(), false)?.placement().clone();
        } else {
            run = &self.run;
            let (settings, files) = (run.settings(), run.model_files()?);
            let (workload, budget) = (work.load(&files.config)?, settings.optimizer.micro_batch_tokens);
            let mut learner =
                run.hardware().load(files, Job { tokens: workload.longest_pass(budget), ..run.job()? })?;
            learner.reset(Lora { rank: settings.model.lora_rank, alpha: settings.model.lora_alpha }, settings.seed);
            let objective = Objective::Rl(Loss { kl: None, ..settings.loss() });
            let adamw = run.adamw(settings.train.learning_rate);
            (seconds, effort) = repeat(&mut || workload.run(&mut *learner, objective, budget, adamw))?;
            placement = learner.placement().clone();
        }
        Ok(Timing {
            work: name,
            device: placement.device,
            precision: placement.precision,
            seconds,
            rollout_tokens: effort.rollout_tokens,
            sampled_tokens: effort.sampled_tokens,
            computed_tokens: effort.computed_tokens,
            store_share: matches!(work, Work::Step).then(|| 1.0 - effort.seconds / seconds),
            estimated_bytes: placement.bytes,
            gpu_bytes: run.settings().model.device.gpu_memory(),
        })
    }
}
