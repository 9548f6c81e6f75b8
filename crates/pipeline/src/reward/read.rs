//! Reads a reward from its file: `.sql`, `.py`, or the `.toml` of a model.

use std::path::Path;
use std::sync::Mutex;

use anyhow::Result;
use rollbook_core::{BlameInput, fingerprint, refuse};
use rollbook_query::{Script, ScriptKind};
use rollbook_scorer::{Model, ModelSettings, Pool, Program, ProgramSettings, SETTINGS_LINE, Scorer};
use rollbook_store::rows::{Language, RewardKind};
use serde_json::Value;

use super::{Asked, How, IMPORTED, Reward, Terms};
use crate::params::{SqlSettings, override_params, parse, settings_lines};

/// Also ends a reward that uses itself.
const MAX_DEPTH: usize = 4;

/// Whether `choice` names a file, as opposed to a built-in or stored reward.
pub(crate) fn is_file(choice: &str) -> bool {
    [".sql", ".py", ".toml"].iter().any(|end| choice.to_lowercase().ends_with(end))
}

impl Reward {
    /// `choice` is the name of a built-in, or a path relative to `folder`. The parameters in `terms`
    /// override the file's own.
    pub(crate) fn read(choice: &str, folder: &Path, terms: Terms) -> Result<Self> {
        Self::read_at(choice, folder, terms, 0)
    }

    fn read_at(choice: &str, folder: &Path, mut terms: Terms, depth: usize) -> Result<Self> {
        let path = folder.join(choice);
        let (name, place) = (stem(choice), path.display().to_string());
        if name == IMPORTED || name.contains('@') {
            refuse!("{place}: a reward cannot be named `{IMPORTED}`, or have `@` in its name");
        }
        let read = || std::fs::read_to_string(&path).blame(&place).map(|text| Script::new(&place, &text).text);
        let (language, text, scorer): (_, _, Box<dyn Scorer>) =
            match path.extension().map(|end| end.to_ascii_lowercase()) {
                Some(end) if end == "py" => {
                    let text = read()?;
                    let mut settings: ProgramSettings = parse(&settings_lines(&text, SETTINGS_LINE), &place)?;
                    settings.params.append(&mut terms.params);
                    (Language::Python, text, Box::new(Program::new(&path, settings).blame(&place)?))
                }
                Some(end) if end == "toml" => {
                    let mut settings: ModelSettings = parse(&read()?, &place)?;
                    let prompt = settings.prompt.clone().unwrap_or_default();
                    override_params(&mut settings.params, std::mem::take(&mut terms.params), &prompt, "params.")
                        .blame(&place)?;
                    (Language::Model, prompt, Box::new(Model::new(settings).blame(&place)?))
                }
                _ => return Self::read_sql(choice, folder, terms, depth),
            };
        terms.scorer = scorer.identity();
        let (version, pool) = (fingerprint(scorer.identity()), Mutex::new(Pool::new(scorer.as_ref())?));
        let how = How::Scorer(Asked { scorer, version, pool, known: Mutex::default() });
        Ok(Self::new(name, place, (language, text, how), terms, Vec::new()))
    }

    fn read_sql(choice: &str, folder: &Path, mut terms: Terms, depth: usize) -> Result<Self> {
        let is_evaluation = Script::is_built_in(ScriptKind::Evaluation, choice)
            || terms.kind == RewardKind::Evaluation && !Script::is_built_in(ScriptKind::Reward, choice);
        let mut script =
            Script::find(if is_evaluation { ScriptKind::Evaluation } else { ScriptKind::Reward }, choice, folder)?;
        let SqlSettings { params, uses } = SqlSettings::of(&script)?;
        if depth >= MAX_DEPTH && !uses.is_empty() {
            refuse!("{}: `uses` can nest at most {MAX_DEPTH} deep; does a reward use itself?", script.place);
        }
        let beside = folder.join(choice).with_file_name("");
        let mut used: Vec<Self> = Vec::new();
        for choice in uses {
            // `judge.tone = "strict"` sets a parameter of the reward `judge`.
            let params = terms.params.shift_remove(&stem(&choice)).or(params.get(&stem(&choice)).cloned());
            let params = params.as_ref().and_then(Value::as_object).cloned().unwrap_or_default();
            let reward = match choice.as_str() {
                IMPORTED => Self::imported(),
                _ => Self::read_at(&choice, &beside, Terms { params, ..terms.clone() }, depth + 1)?,
            };
            if reward.name == script.name || used.iter().any(|other| other.name == reward.name) {
                refuse!("{}: two of it and the rewards that it uses are named `{}`", script.place, reward.name);
            }
            used.push(reward);
        }
        script.params = params;
        override_params(&mut script.params, terms.params, &script.text, "$").blame(&script.place)?;
        // SQL itself cannot fail on one rollout, so the choice would only make a second version.
        let terms = Terms { params: script.params.clone(), skip_failed: false, ..terms };
        Ok(Self::new(
            script.name.clone(),
            script.place.clone(),
            (Language::Sql, script.text.clone(), How::Sql(script)),
            terms,
            used,
        ))
    }
}

fn stem(choice: &str) -> String {
    Path::new(choice).file_stem().unwrap_or_default().to_string_lossy().into()
}
