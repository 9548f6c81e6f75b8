//! What a trainer says only through the names of its files and folders.

use std::path::Path;

#[derive(Default)]
pub(super) struct PathHints {
    /// From a folder such as `step_12`.
    pub folder_step: Option<usize>,
    /// From a name such as `0012.parquet`.
    pub file_number: Option<usize>,
    /// The names between that folder and the file, with the file's own.
    pub below_step: Vec<String>,
    /// The name of the file's folder, in lower case.
    pub folder: String,
}

impl PathHints {
    pub(super) fn of(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        // prime-rl's files lie deepest, at `step_12/train/all/traces.jsonl`.
        let names = Vec::from_iter(path.iter().rev().take(4).map(|name| name.to_string_lossy().to_lowercase()));
        let mut steps = names
            .iter()
            .enumerate()
            .filter_map(|(depth, name)| Some((depth, name.strip_prefix("step_")?.parse().ok()?)));
        let step = steps.next();
        Self {
            folder_step: step.map(|(_, step)| step),
            file_number: names.first().and_then(|name| name.split('.').next()?.parse().ok()),
            below_step: names[..step.map_or(0, |(depth, _)| depth)].to_vec(),
            folder: names.get(1).cloned().unwrap_or_default(),
        }
    }
}
