//! What stages need that is slow to load. Each is loaded once, and checked against the run's pins.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use rollbook_bench::Effort;
use rollbook_chat::Chat;
use rollbook_core::Record;
use rollbook_env::{Environment, Inputs};
use rollbook_ingest::read_records;
use rollbook_journal::{EVALUATION_PIN, Ledger, Pins, Point};
use rollbook_model::{AdapterFiles, Lora, ModelFiles};
use rollbook_query::Snapshot;
use rollbook_rollout::{Agent, SamplerKind, Server};
use rollbook_settings::Settings;
use rollbook_store::rows::TaskRow;
use rollbook_train::{Checkpoint, Hardware, Job, Learner, Placement};

use crate::run::Run;

pub(crate) const FROM_PIN: &str = "what the run starts from";
pub(crate) const MODEL_PIN: &str = "the model's files";
pub(crate) const ENVIRONMENT_PIN: &str = "the environment's tools or fixtures";
pub(crate) const RECORDINGS: &str = "recordings.json";

#[derive(Default)]
pub(crate) struct Resources {
    environment: OnceCell<Environment>,
    /// The rows of `environment.replay.query`.
    queried: OnceCell<Vec<Record>>,
    server: OnceCell<Option<Server>>,
    /// The adapters on the server that have passed their probe.
    pub probed: RefCell<HashSet<Option<String>>>,
    model_files: OnceCell<ModelFiles>,
    chat: OnceCell<Chat>,
    /// With the number of files that they were read from.
    tasks: RefCell<(usize, Rc<[TaskRow]>)>,
    learner: OnceCell<RefCell<Box<dyn Learner>>>,
    /// The committed policy that the learner holds unchanged, and whether with its optimizer.
    pub held: Cell<Option<(Point, bool)>>,
    pub effort: RefCell<Effort>,
    pub shared: Arc<Shared>,
}

/// What the stages of one process have in common.
#[derive(Default)]
pub(crate) struct Shared {
    /// Held while downloading, so that each file is fetched once.
    downloads: Mutex<()>,
    /// It has the frozen weights, and no policy.
    model: Mutex<Option<Box<dyn Learner>>>,
    /// One gateway serves every stage, since its port may be fixed.
    agent: Mutex<Option<Arc<Agent>>>,
    /// How many stages may be sampling while another works.
    samplers: usize,
}

impl Shared {
    pub(crate) fn among_samplers(samplers: usize) -> Self {
        Self { samplers, ..Self::default() }
    }
}

fn once<T>(cell: &OnceCell<T>, load: impl FnOnce() -> Result<T>) -> Result<&T> {
    if let Some(loaded) = cell.get() {
        return Ok(loaded);
    }
    let loaded = load()?;
    Ok(cell.get_or_init(|| loaded))
}

pub(crate) fn stored_adapter(ledger: &Ledger, policy: Point) -> Result<Option<AdapterFiles>> {
    Ok(ledger.adapter(policy)?.map(|files| AdapterFiles { config: files.config, weights: files.weights }))
}

impl Run<'_> {
    /// The pins that the pipeline file alone decides.
    pub(crate) fn setting_pins(&self) -> Pins {
        let Settings { model, tasks, sampler, .. } = self.settings();
        let source = if self.pipeline.model_folder.is_some() {
            "a folder".into()
        } else {
            format!("{}@{}", model.name, model.revision)
        };
        let pins = [
            ("seed", self.settings().seed.to_string()),
            ("tasks.val_share or tasks.test_share", format!("{} and {}", tasks.val_share, tasks.test_share)),
            ("model.name or model.revision", source),
            (
                "the policy on a fixed sampler",
                self.fixed_model()
                    .map_or("none".to_owned(), |name| format!("{name} on {}", serde_json::json!(sampler.kind))),
            ),
            ("model.lora_rank", model.lora_rank.to_string()),
            ("model.lora_alpha", model.lora_alpha.to_string()),
            ("model.template_options", serde_json::Value::from(model.template_options.clone()).to_string()),
            (EVALUATION_PIN, self.pipeline.scripts.evaluation.label()),
        ];
        // A fork can be resumed by its name alone.
        let from = &self.settings().from;
        let from = from
            .policy
            .as_ref()
            .map(|policy| format!("{policy} {} its optimizer", if from.optimizer { "with" } else { "without" }));
        pins.into_iter()
            .chain(from.map(|from| (FROM_PIN, from)))
            .map(|(name, value)| (name.to_owned(), value))
            .collect()
    }

    /// The name of the model that samples, if that cannot be trained.
    pub(crate) fn fixed_model(&self) -> Option<&str> {
        let Settings { sampler, model, .. } = self.settings();
        sampler.kind.is_fixed().then(|| sampler.model.as_deref().unwrap_or(&model.name))
    }

    /// Refuses to continue a run under something other than it started with.
    pub(crate) fn check_pin(&self, name: &str, now: &str) -> Result<()> {
        match self.ledger.pins().and_then(|pins| pins.get(name)) {
            Some(then) if then != now => Err(self.changed(name, then, now)),
            _ => Ok(()),
        }
    }

    pub(crate) fn changed(&self, name: &str, then: &str, now: &str) -> anyhow::Error {
        let run = &self.pipeline.name;
        let advice = "change it back, or start a new run with `--set name=...`";
        rollbook_core::BadInput(format!("{name} changed since the run `{run}` began, from {then} to {now}; {advice}"))
            .into()
    }

    /// A query runs only once, since the store that it reads keeps growing. `prepare` keeps its rows.
    pub(crate) fn queried_recordings(&self) -> Result<&[Record]> {
        let rows = once(&self.resources.queried, || match &self.pipeline.scripts.replay {
            None => Ok(Vec::new()),
            Some(query) if self.ledger.pins().is_none() => Snapshot::of_store(&self.store)?.query(query)?.records(),
            Some(_) => {
                let kept = self.ledger.read_named(&self.ledger.prepared_files(), RECORDINGS)?;
                Ok(kept.map(|json| serde_json::from_slice(&json)).transpose()?.unwrap_or_default())
            }
        });
        Ok(rows?)
    }

    /// One that shares no process or cache with any other.
    pub(crate) fn new_environment(&self) -> Result<Environment> {
        let (settings, folder) = (self.settings(), &self.pipeline.folder);
        let queried = (1..)
            .zip(self.queried_recordings()?)
            .map(|(row, own)| (format!("environment.replay.query, row {row}"), own.clone()));
        let agent = settings.agent.identity(folder);
        Environment::new(
            &settings.environment,
            Inputs { seed: settings.seed, folder, read: &read_records, queried: queried.collect(), agent },
        )
    }

    pub(crate) fn environment(&self) -> Result<&Environment> {
        let environment = once(&self.resources.environment, || self.new_environment())?;
        self.check_pin(ENVIRONMENT_PIN, environment.fingerprint())?;
        Ok(environment)
    }

    /// The outside agent, with its gateway listening, if the pipeline has one.
    pub(crate) fn agent(&self) -> Result<Option<Arc<Agent>>> {
        let (settings, folder) = (&self.settings().agent, &self.pipeline.folder);
        let mut agent = self.resources.shared.agent.lock().unwrap_or_else(PoisonError::into_inner);
        if agent.is_none() && settings.identity(folder).is_some() {
            let started = agent.insert(Arc::new(Agent::new(settings, folder)?));
            self.progress.note(&format!("gateway: at {}", started.gateway_url()));
        }
        Ok(agent.clone())
    }

    /// `None` for the built-in sampler.
    pub(crate) fn server(&self) -> Result<Option<&Server>> {
        let Settings { sampler, model, .. } = self.settings();
        Ok(once(&self.resources.server, || Server::new(sampler, &model.name))?.as_ref())
    }

    pub(crate) fn model_files(&self) -> Result<&ModelFiles> {
        let files = once(&self.resources.model_files, || match &self.pipeline.model_folder {
            Some(folder) => ModelFiles::in_folder(folder),
            None => {
                let model = &self.settings().model;
                let pins = self.ledger.pins().or_else(|| self.ledger.parent.as_ref()?.pins());
                let revision = pins.and_then(|pins| pins.get(MODEL_PIN)).unwrap_or(&model.revision);
                let _alone = self.resources.shared.downloads.lock();
                ModelFiles::download(&model.name, revision, self.progress)
            }
        })?;
        self.check_pin(MODEL_PIN, &files.revision)?;
        Ok(files)
    }

    pub(crate) fn chat(&self) -> Result<&Chat> {
        once(&self.resources.chat, || {
            Chat::read(
                &self.model_files()?.folder,
                self.environment()?.tools(),
                &self.settings().model.template_options,
            )
        })
    }

    /// The tasks as `prepare` stored them, appended ones too.
    pub(crate) fn tasks(&self) -> Result<Rc<[TaskRow]>> {
        let (files, mut known) = (self.ledger.prepared_files(), self.resources.tasks.borrow_mut());
        if known.0 != files.len() {
            *known = (files.len(), self.store.rows(&files)?.into());
        }
        Ok(known.1.clone())
    }

    pub(crate) fn job(&self) -> Result<Job> {
        let Settings { model, rollout, optimizer, .. } = self.settings();
        let episode = rollout.max_tokens_per_episode.min(self.model_files()?.config.context_length);
        let step = episode * rollout.tasks_per_step * rollout.group_size;
        Ok(Job {
            precision: model.precision,
            rank: model.lora_rank,
            tokens: episode.max(optimizer.micro_batch_tokens.min(step)),
        })
    }

    pub(crate) fn hardware(&self) -> Hardware {
        let Settings { model, sampler, .. } = self.settings();
        Hardware {
            device: model.device,
            kernels: model.kernels,
            training: model.devices.clone(),
            sampling: model.sampling_devices.clone(),
            samplers_beside: if sampler.kind == SamplerKind::BuiltIn { self.resources.shared.samplers } else { 0 },
        }
    }

    fn load_learner(&self) -> Result<RefCell<Box<dyn Learner>>> {
        let (files, job) = (self.model_files()?, self.job()?);
        let mut shared = self.resources.shared.model.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(loaded) = &*shared {
            return Ok(RefCell::new(loaded.sibling()));
        }
        let learner = shared.insert(self.hardware().load(files, job)?).sibling();
        let Placement { device, precision, bytes } = learner.placement();
        self.progress.note(&format!(
            "model: on {device}, in {precision}; training takes up to about {:.1} GB",
            *bytes as f64 / 1e9
        ));
        Ok(RefCell::new(learner))
    }

    /// The model under `policy`, to sample from or, with its optimizer, to update. Unless it is known to hold
    /// just what was committed, its state is read from the store, so that nothing builds on an update that was lost.
    pub(crate) fn learner(&self, policy: Point, is_for_update: bool) -> Result<RefMut<'_, Box<dyn Learner>>> {
        let mut learner = once(&self.resources.learner, || self.load_learner())?.borrow_mut();
        let mut held = self.resources.held.take();
        if !held.is_some_and(|(point, has_optimizer)| point == policy && (has_optimizer || !is_for_update)) {
            self.restore(&mut **learner, policy, is_for_update).with_context(|| format!("the policy {policy}"))?;
            held = Some((policy, is_for_update));
        }
        self.resources.held.set(held.filter(|_| !is_for_update));
        Ok(learner)
    }

    fn restore(&self, learner: &mut dyn Learner, policy: Point, with_optimizer: bool) -> Result<()> {
        let Settings { model, seed, .. } = self.settings();
        let Some(adapter) = crate::resources::stored_adapter(&self.ledger, policy)? else {
            learner.reset(Lora { rank: model.lora_rank, alpha: model.lora_alpha }, *seed);
            return Ok(());
        };
        let optimizer = if with_optimizer { self.ledger.optimizer(policy)? } else { None };
        learner.restore(&Checkpoint { adapter, optimizer })
    }
}
