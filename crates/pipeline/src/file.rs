//! Reads a pipeline file, with overrides from the command line.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rollbook_core::{BlameInput, refuse};
use rollbook_ingest::{Expected, SopBench};
use rollbook_journal::PolicyChoice;
use rollbook_query::{Script, ScriptKind};
use rollbook_rollout::Verifiers;
use rollbook_settings::{LineEnds, RewardChoice, Settings, is_stated, parse, validate};
use rollbook_store::is_url;

use crate::scripts::Scripts;

/// The store that is used when nothing names one, in the working folder.
pub const DEFAULT_STORE: &str = "rollbook-store";

/// A pipeline file, checked, with its paths resolved and its SQL read.
pub struct Pipeline {
    pub(crate) name: String,
    pub(crate) settings: Settings,
    pub(crate) scripts: Scripts,
    pub(crate) path: PathBuf,
    pub(crate) overrides: Vec<String>,
    pub(crate) line_ends: LineEnds,
    /// Where the file is, and where its commands run.
    pub(crate) folder: PathBuf,
    /// Set if `model.name` is a folder.
    pub(crate) model_folder: Option<PathBuf>,
}

impl Pipeline {
    /// Each of `overrides` is `key=value`, and means what that line would mean in the file.
    pub fn read(path: &Path, overrides: &[String]) -> Result<Self> {
        Self::read_with(path, overrides, LineEnds::Plain)
    }

    pub(crate) fn read_with(path: &Path, overrides: &[String], line_ends: LineEnds) -> Result<Self> {
        let folder = path.parent().unwrap_or(Path::new(""));
        let mut settings = parse(path, overrides, line_ends)?;
        validate(&settings).blame(path.display())?;

        let Settings { store, from, tasks, environment, sampler, sft, check, tensorboard, .. } = &mut settings;
        let optional = [
            &mut tasks.path,
            &mut tasks.sop_bench,
            &mut tasks.val_path,
            &mut tasks.test_path,
            &mut sft.demonstrations,
            &mut from.adapter,
            &mut check.production_tools,
            &mut tensorboard.folder,
        ];
        let store = store.as_mut().filter(|store| !is_url(store));
        for path in optional.into_iter().flatten().chain(store).chain([&mut sampler.adapter_folder]) {
            *path = folder.join(&path);
        }
        environment.resolve(folder);
        adopt_sop_bench(&mut settings)?;
        if settings.has_own_rewards() {
            adopt_own_rewards(&mut settings, |keys| is_stated(path, overrides, keys))?;
        }

        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let mut name = settings.name.clone().unwrap_or_else(|| stem.into());
        if let Some(choice) =
            settings.from.policy.as_deref().map(PolicyChoice::parse).filter(|choice| choice.run == name)
        {
            name = format!("{name}-from-{}", choice.place);
        }
        Ok(Self {
            name,
            path: path.to_owned(),
            overrides: overrides.to_vec(),
            line_ends,
            folder: folder.to_owned(),
            scripts: Scripts::find(&settings, folder)?,
            model_folder: model_folder(&settings.model.name, folder).blame(path.display())?,
            settings,
        })
    }

    /// Reads the same file and overrides, followed by `more`.
    pub(crate) fn read_again(&self, more: &[String]) -> Result<Self> {
        Self::read_with(&self.path, &[&self.overrides, more].concat(), self.line_ends)
    }

    /// Names the base model. A folder is named in full, so that PEFT finds it from anywhere.
    pub(crate) fn base_model(&self) -> Result<String> {
        Ok(match &self.model_folder {
            Some(folder) => folder.canonicalize()?.display().to_string(),
            None => self.settings.model.name.clone(),
        })
    }

    /// Whether an outside agent plays its episodes.
    pub fn has_agent(&self) -> bool {
        self.settings.agent.identity(&self.folder).is_some() || self.settings.uses_verifiers()
    }

    pub(crate) fn verifiers(&self) -> Option<Verifiers<'_>> {
        let Settings { verifiers, seed, .. } = &self.settings;
        self.settings.uses_verifiers().then_some(Verifiers { settings: verifiers, folder: &self.folder, seed: *seed })
    }

    /// The name of its run.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The store that the file names, if it names one.
    pub fn store(&self) -> Option<&Path> {
        self.settings.store.as_deref()
    }
}

/// A domain fills in what the file does not say.
fn adopt_sop_bench(Settings { tasks, environment, score, eval, .. }: &mut Settings) -> Result<()> {
    let Some(domain) = tasks.sop_bench.as_deref().map(SopBench::read).transpose()? else { return Ok(()) };
    tasks.system.get_or_insert(domain.procedure);
    environment.specs.get_or_insert(domain.specs);
    environment.replay.path = environment.replay.path.take().or(domain.recordings);
    // Some of its right answers break its own schemas.
    environment.validate.get_or_insert(false);
    for (choice, params) in [(&score.reward, &mut score.params), (&eval.evaluation, &mut eval.params)] {
        let RewardChoice::One(choice) = choice else { continue };
        let mut shipped =
            [ScriptKind::Reward, ScriptKind::Evaluation].into_iter().filter(|&kind| Script::is_built_in(kind, choice));
        if shipped
            .any(|kind| Script::find(kind, choice, Path::new("")).is_ok_and(|script| script.text.contains("$tag")))
        {
            params.entry("tag").or_insert(domain.tag.as_str().into());
        }
    }
    Ok(())
}

/// Unless the file says otherwise, such an environment's rewards train and evaluate, and its tasks need no answers.
fn adopt_own_rewards(settings: &mut Settings, is_stated: impl Fn(&[&str]) -> Result<bool>) -> Result<()> {
    let reported = RewardChoice::One("reported".to_owned());
    if !is_stated(&["score", "reward"])? {
        settings.score.reward = reported.clone();
    }
    if !is_stated(&["eval", "evaluation"])? {
        settings.eval.evaluation = reported;
    }
    if !is_stated(&["tasks", "expected"])? {
        settings.tasks.expected = Expected::Fields(Vec::new());
    }
    Ok(())
}

fn model_folder(name: &str, folder: &Path) -> Result<Option<PathBuf>> {
    let path = folder.join(name);
    let is_plain = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    if !path.is_dir() && !name.split_once('/').is_some_and(|(owner, model)| is_plain(owner) && is_plain(model)) {
        refuse!(
            "model.name: {} is not a folder, and `{name}` is not a name on the hub, such as `owner/model`",
            path.display()
        );
    }
    Ok(path.is_dir().then_some(path))
}
