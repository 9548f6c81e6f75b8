//! The files that a Python program is made of, so that a fix in any of them makes a new version.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rollbook_core::{BlameInput, sha256};
use serde_json::Value;

/// A program and its own modules, as they were at one moment. A worker runs this text, whatever is saved meanwhile,
/// so that the code which is hashed is the code which runs.
#[doc(hidden)]
pub struct Sources {
    path: PathBuf,
    pub main: String,
    /// Each module is here by its path from the program's folder.
    modules: BTreeMap<String, String>,
}

impl Sources {
    pub fn read(path: &Path) -> Result<Self> {
        let main = read(path)?;
        Ok(Self { path: std::path::absolute(path)?, modules: read_modules(path, &main)?, main })
    }

    pub fn module_hashes(&self) -> BTreeMap<String, String> {
        hashes(&self.modules)
    }

    /// Gives each file's text by its path, for `sources` in a worker's setup.
    pub fn to_json(&self) -> Value {
        let modules = self.modules.iter().map(|(name, text)| (self.path.with_file_name("").join(name), text));
        modules
            .chain([(self.path.clone(), &self.main)])
            .map(|(path, text)| (path.display().to_string(), text.as_str()))
            .collect()
    }
}

/// A hash of each module beside or below `program` that it imports, directly or not, by its relative path.
pub fn imported_by(program: &Path, source: &str) -> Result<BTreeMap<String, String>> {
    Ok(hashes(&read_modules(program, source)?))
}

fn hashes(modules: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    modules.iter().map(|(name, text)| (name.clone(), sha256(text.as_bytes()))).collect()
}

fn read(path: &Path) -> Result<String> {
    Ok(std::fs::read_to_string(path).blame(path.display())?.replace("\r\n", "\n"))
}

fn read_modules(program: &Path, source: &str) -> Result<BTreeMap<String, String>> {
    let root = program.parent().unwrap_or(Path::new(""));
    let mut texts = BTreeMap::new();
    let mut waiting = modules(source, Path::new(""));
    while let Some(module) = waiting.pop() {
        for file in [module.with_extension("py"), module.join("__init__.py")] {
            let name = file.to_string_lossy().replace('\\', "/");
            let path = root.join(&file);
            if path.is_file() && !texts.contains_key(&name) {
                let text = read(&path)?;
                waiting.extend(modules(&text, file.parent().unwrap_or(Path::new(""))));
                texts.insert(name, text);
            }
        }
    }
    Ok(texts)
}

/// Every module that an import in `source` could mean. `package` is the folder of its file.
fn modules(source: &str, package: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let mut lines = source.lines().flat_map(|line| line.split('#').next().unwrap_or("").split([';', ':']));
    while let Some(line) = lines.next() {
        let mut statement = line.trim().to_owned();
        if !statement.starts_with("import ") && !statement.starts_with("from ") {
            continue;
        }
        while statement.ends_with('\\') || (statement.contains('(') && !statement.contains(')')) {
            let Some(more) = lines.next() else { break };
            statement = format!("{} {}", statement.trim_end_matches('\\'), more.trim());
        }
        let Some((from, names)) = statement.split_once("import ") else { continue };
        let from = from.trim_start_matches("from ").trim();
        let dots = from.len() - from.trim_start_matches('.').len();
        let start = dots.checked_sub(1).and_then(|up| package.ancestors().nth(up)).unwrap_or(Path::new(""));
        for name in names.split(',').filter_map(|name| name.trim_matches(['(', ')', ' ']).split(' ').next()) {
            let mut module = start.to_owned();
            for part in from.split('.').chain(name.split('.')).filter(|part| !part.is_empty()) {
                module.push(part);
                found.push(module.clone());
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_import_is_followed() {
        let source = "import a, b.c as d  # import e\ndef f():\n    from .g import (\n h,\n i)\ntry: from .. import j";
        let found: Vec<_> = modules(source, Path::new("p/q")).iter().map(|path| path.display().to_string()).collect();
        assert_eq!(found, ["a", "b", "b/c", "p/q/g", "p/q/g/h", "p/q/g", "p/q/g/i", "p/j"]);
    }
}
