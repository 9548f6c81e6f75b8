//! Reads a reward from its file: `.sql`, `.py`, or the `.toml` of a model.

use std::path::Path;
use std::sync::Mutex;

use anyhow::Result;
use rollbook_core::{BlameInput, fingerprint, read_text, refuse};
use rollbook_journal::IMPORTED;
use rollbook_query::{Script, ScriptKind};
use rollbook_scorer::{Model, ModelSettings, Pool, Program, ProgramSettings, SETTINGS_LINE, Scorer, split_reference};
use rollbook_store::rows::{Language, RewardKind};
use serde_json::Value;

use super::{Asked, How, Reward, Terms};
use crate::params::{SqlSettings, override_params, parse, settings_lines};

/// Also ends a reward that uses itself.
const MAX_DEPTH: usize = 4;

/// The shipped reward that adds others up.
pub(super) const WEIGHTED: &str = "weighted";

/// Whether `choice` is to be read from files, as opposed to naming a built-in or stored reward.
pub(crate) fn is_file(choice: &str) -> bool {
    let has_ending = [".sql", ".toml"].iter().any(|end| choice.to_lowercase().ends_with(end));
    has_ending || split_reference(choice).is_some() || weighted_parts(choice).is_some()
}

/// The weight and the choice of each part of a sum, such as `a.py:right + 0.5 * a.py:short`.
fn weighted_parts(choice: &str) -> Option<Vec<(f64, &str)>> {
    fn weighted(part: &str) -> Option<(f64, &str)> {
        let (weight, choice) = part.split_once('*')?;
        Some((weight.trim().parse().ok()?, choice.trim()))
    }
    let is_sum = choice.contains(" + ") || weighted(choice).is_some();
    is_sum.then(|| choice.split(" + ").map(|part| weighted(part).unwrap_or((1.0, part.trim()))).collect())
}

impl Reward {
    /// `choice` is the name of a built-in, or a path relative to `folder`. The parameters in `terms`
    /// override the file's own.
    pub fn read(choice: &str, folder: &Path, terms: Terms) -> Result<Self> {
        match weighted_parts(choice).filter(|_| !folder.join(choice).exists()) {
            Some(parts) => Self::read_sum(&parts, folder, terms),
            None => Self::read_at(choice, folder, terms, 0),
        }
    }

    fn read_sum(parts: &[(f64, &str)], folder: &Path, mut terms: Terms) -> Result<Self> {
        let mut script = Script::find(ScriptKind::Reward, WEIGHTED, folder)?;
        let choices = Vec::from_iter(parts.iter().map(|&(_, choice)| choice.to_owned()));
        let used = Self::read_used(&script, &choices, folder, &mut terms, 0)?;
        if let Some(unknown) = terms.params.keys().next() {
            refuse!(
                "no reward in the list is named `{unknown}`; set a parameter of one as in `{}.{unknown}`",
                used[0].name
            );
        }
        if let Some(odd) = used.iter().find(|reward| reward.name.contains(['"', '\\'])) {
            refuse!("{}: a reward in a list cannot have a quote or a backslash in its name", odd.place);
        }
        if let Some((weight, choice)) = parts.iter().find(|(weight, _)| !weight.is_finite()) {
            refuse!("the weight of `{choice}` is {weight}");
        }
        script.params.insert("names".into(), used.iter().map(|reward| reward.name.as_str()).collect());
        script.params.insert("weights".into(), parts.iter().map(|&(weight, _)| weight).collect());
        Ok(Self::of_sql(script, terms, used))
    }

    fn read_at(choice: &str, folder: &Path, mut terms: Terms, depth: usize) -> Result<Self> {
        let (file, function) = split_reference(choice).unwrap_or((choice, None));
        let path = folder.join(file);
        let name = name_of(choice);
        let place = folder.join(choice).display().to_string();
        if name == IMPORTED || name.contains('@') {
            refuse!("{place}: a reward cannot be named `{IMPORTED}`, or have `@` in its name");
        }
        let read = || read_text(&path).blame(&place).map(|text| Script::new(&place, &text).text);
        let (language, text, scorer): (_, _, Box<dyn Scorer>) =
            match path.extension().map(|end| end.to_ascii_lowercase()) {
                Some(end) if end == "py" => {
                    let text = read()?;
                    let mut settings: ProgramSettings = parse(&settings_lines(&text, SETTINGS_LINE), &place)?;
                    settings.params.append(&mut terms.params);
                    if let Some(function) = function {
                        settings = settings.with_function(function);
                    }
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
        let version = fingerprint(scorer.identity());
        let pool = Mutex::new(Pool::new(scorer.as_ref())?);
        let how = How::Scorer(Asked { scorer, version, pool, known: Mutex::default(), vocabulary: Mutex::default() });
        Ok(Self::new(name, place, language, text, how, terms, Vec::new()))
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
        if choice == WEIGHTED {
            refuse!(
                "`{WEIGHTED}` is what a list of rewards runs as; give the list, or a sum such as \"a.sql + 0.5 * b.py\""
            );
        }
        script.params = params;
        let used = Self::read_used(&script, &uses, &folder.join(choice).with_file_name(""), &mut terms, depth)?;
        override_params(&mut script.params, std::mem::take(&mut terms.params), &script.text, "$")
            .blame(&script.place)?;
        Ok(Self::of_sql(script, terms, used))
    }

    /// The rewards that `script` reads. Their parameters are taken out of `terms`.
    fn read_used(
        script: &Script,
        choices: &[String],
        folder: &Path,
        terms: &mut Terms,
        depth: usize,
    ) -> Result<Vec<Self>> {
        let mut used: Vec<Self> = Vec::new();
        for choice in choices {
            // `judge.tone = "strict"` sets a parameter of the reward `judge`.
            let params = terms.params.shift_remove(&name_of(choice)).or(script.params.get(&name_of(choice)).cloned());
            let params = params.as_ref().and_then(Value::as_object).cloned().unwrap_or_default();
            let reward = match choice.as_str() {
                IMPORTED => Self::imported(),
                _ => Self::read_at(choice, folder, Terms { params, ..terms.clone() }, depth + 1)?,
            };
            if reward.name == script.name || used.iter().any(|other| other.name == reward.name) {
                refuse!("{}: two of it and the rewards that it uses are named `{}`", script.place, reward.name);
            }
            used.push(reward);
        }
        Ok(used)
    }

    fn of_sql(script: Script, terms: Terms, used: Vec<Self>) -> Self {
        // SQL itself cannot fail on one rollout, so the choice would only make a second version.
        let terms = Terms { params: script.params.clone(), skip_failed: false, ..terms };
        let name = script.name.clone();
        let place = script.place.clone();
        let text = script.text.clone();
        Self::new(name, place, Language::Sql, text, How::Sql(script), terms, used)
    }
}

/// The function that it names, or else the stem of its file.
fn name_of(choice: &str) -> String {
    let function = split_reference(choice).and_then(|(_, function)| function);
    function.map_or_else(|| Path::new(choice).file_stem().unwrap_or_default().to_string_lossy().into(), str::to_owned)
}
