//! What a stage may read and not change: the pipeline, and the inputs that it names.
//!
//! Each input is slow to load, so it is loaded when it is first asked for, and checked against the run's pins.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use rollbook_chat::Chat;
use rollbook_core::{Progress, Record};
use rollbook_env::{Environment, Inputs};
use rollbook_ingest::read_records;
use rollbook_journal::{Journal, Pin};
use rollbook_model::ModelFiles;
use rollbook_query::Snapshot;
use rollbook_rollout::Agent;
use rollbook_settings::Settings;
use rollbook_store::rows::TaskRow;
use rollbook_train::Learner;

use crate::file::Pipeline;
use crate::scripts::Scripts;
use crate::stop::Stop;

pub(crate) const RECORDINGS: &str = "recordings.json";

pub(crate) struct Context<'a> {
    pub pipeline: Pipeline,
    pub stop: Stop,
    pub progress: &'a dyn Progress,
    pub shared: Arc<Shared>,
    loaded: Loaded,
}

#[derive(Default)]
struct Loaded {
    environment: OnceCell<Environment>,
    recordings: OnceCell<Vec<Record>>,
    model_files: OnceCell<ModelFiles>,
    chat: OnceCell<Chat>,
    tasks: RefCell<Tasks>,
}

#[derive(Default)]
struct Tasks {
    rows: Rc<[TaskRow]>,
    /// The rows are read again when the run has more files than this.
    file_count: usize,
}

/// What the stages of one process have in common.
#[derive(Default)]
pub(crate) struct Shared {
    /// This is held while downloading, so that each file is fetched once.
    pub downloads: Mutex<()>,
    /// This learner has the frozen weights, and no policy.
    pub weights: Mutex<Option<Box<dyn Learner>>>,
    /// One gateway serves every stage, since its port may be fixed.
    pub agent: Mutex<Option<Arc<Agent>>>,
    /// This many stages may be sampling while another works.
    pub samplers: usize,
}

fn once<T>(cell: &OnceCell<T>, load: impl FnOnce() -> Result<T>) -> Result<&T> {
    if let Some(loaded) = cell.get() {
        return Ok(loaded);
    }
    let loaded = load()?;
    Ok(cell.get_or_init(|| loaded))
}

impl<'a> Context<'a> {
    pub(crate) fn new(pipeline: Pipeline, stop: Stop, progress: &'a dyn Progress) -> Self {
        Self { pipeline, stop, progress, shared: Arc::default(), loaded: Loaded::default() }
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.pipeline.settings
    }

    pub(crate) fn scripts(&self) -> &Scripts {
        &self.pipeline.scripts
    }

    /// Gives the rows of `environment.replay.query`. It runs only once, since the store keeps growing, and `prepare` keeps them.
    pub(crate) fn recordings(&self, journal: &Journal) -> Result<&[Record]> {
        let rows = once(&self.loaded.recordings, || match &self.scripts().replay {
            None => Ok(Vec::new()),
            Some(query) if !journal.is_prepared() => Snapshot::of_store(journal.store())?.query(query)?.records(),
            Some(_) => {
                let kept = journal.read_named(&journal.prepared_files(), RECORDINGS)?;
                Ok(kept.map(|json| serde_json::from_slice(&json)).transpose()?.unwrap_or_default())
            }
        });
        Ok(rows?)
    }

    /// Makes an environment that shares no process or cache with any other.
    pub(crate) fn new_environment(&self, journal: &Journal) -> Result<Environment> {
        let settings = self.settings();
        let folder = &self.pipeline.folder;
        let numbered = (1..).zip(self.recordings(journal)?);
        let queried = numbered.map(|(number, row)| (format!("environment.replay.query, row {number}"), row.clone()));
        let verifiers = self.pipeline.verifiers().map(|verifiers| verifiers.identity()).transpose()?;
        let agent = verifiers.or_else(|| settings.agent.identity(folder));
        let inputs = Inputs { seed: settings.seed, folder, read: &read_records, queried: queried.collect(), agent };
        Environment::new(&settings.environment, inputs)
    }

    pub(crate) fn environment(&self, journal: &Journal) -> Result<&Environment> {
        journal.check_pin(Pin::Environment, self.environment_pin(journal)?)?;
        once(&self.loaded.environment, || self.new_environment(journal))
    }

    /// Gives the outside agent, with its gateway listening, if the pipeline has one.
    pub(crate) fn agent(&self) -> Result<Option<Arc<Agent>>> {
        let mut agent = self.shared.agent.lock().unwrap_or_else(PoisonError::into_inner);
        if agent.is_none() && self.pipeline.has_agent() {
            let settings = &self.settings().agent;
            let started = match self.pipeline.verifiers() {
                Some(verifiers) => verifiers.agent(settings),
                None => Agent::new(settings, &self.pipeline.folder),
            };
            let started = agent.insert(Arc::new(started?));
            self.progress.note(&format!("gateway: at {}", started.gateway_url()));
        }
        Ok(agent.clone())
    }

    /// Gives the environment's fingerprint, in the form that the run's line began with.
    pub(crate) fn environment_pin(&self, journal: &Journal) -> Result<&str> {
        let environment = once(&self.loaded.environment, || self.new_environment(journal))?;
        let verbatim = environment.verbatim_fingerprint();
        Ok(if journal.has_pinned(Pin::Environment, verbatim) { verbatim } else { environment.fingerprint() })
    }

    pub(crate) fn model_files(&self, journal: &Journal) -> Result<&ModelFiles> {
        let model = &self.settings().model;
        let find = || match &self.pipeline.model_folder {
            Some(folder) => ModelFiles::in_folder(folder),
            None => {
                let pins = journal.pins().or_else(|| journal.parent()?.pins());
                let revision = pins.and_then(|pins| pins.get(&Pin::ModelFiles)).unwrap_or(&model.revision);
                let _alone = self.shared.downloads.lock();
                ModelFiles::download(&model.name, revision, self.progress)
            }
        };
        let files = once(&self.loaded.model_files, || model.applied_to(find()?))?;
        journal.check_pin(Pin::ModelFiles, &files.revision)?;
        Ok(files)
    }

    pub(crate) fn chat(&self, journal: &Journal) -> Result<&Chat> {
        once(&self.loaded.chat, || {
            let folder = &self.model_files(journal)?.folder;
            Chat::read(folder, self.environment(journal)?.tools(), &self.settings().model.template_options)
        })
    }

    /// Gives the tasks as they have been corrected, with appended ones and dropped ones.
    pub(crate) fn tasks(&self, journal: &Journal) -> Result<Rc<[TaskRow]>> {
        let files = journal.prepared_files();
        let mut known = self.loaded.tasks.borrow_mut();
        if known.file_count != files.len() {
            *known = Tasks { rows: journal.store().tasks(&files)?.into(), file_count: files.len() };
        }
        Ok(known.rows.clone())
    }
}
