//! Helpers that the tests of several crates include by path.

#![allow(dead_code)]

use std::path::{Path, PathBuf};

use serde_json::Value;

pub(crate) fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The folder of reference values.
pub(crate) fn vectors() -> PathBuf {
    std::env::var_os("ROLLBOOK_VECTORS").map_or_else(|| repository().join("tests/vectors"), PathBuf::from)
}

/// The folder of every tiny model among the reference values.
pub(crate) fn tiny_models() -> Vec<PathBuf> {
    let entries = std::fs::read_dir(vectors().join("tiny")).unwrap();
    let mut folders: Vec<_> = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    folders.sort();
    assert!(!folders.is_empty());
    folders
}

/// One of the project's own tiny models, whatever `ROLLBOOK_VECTORS` says.
pub(crate) fn tiny_model(name: &str) -> PathBuf {
    repository().join("tests/vectors/tiny").join(name)
}

pub(crate) fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

/// Every number in a value, however deeply its lists nest.
pub(crate) fn numbers(value: &Value) -> Vec<f64> {
    value.as_array().map_or_else(|| vec![value.as_f64().unwrap()], |list| list.iter().flat_map(numbers).collect())
}

pub(crate) fn ids(list: &Value) -> Vec<u32> {
    numbers(list).into_iter().map(|id| id as u32).collect()
}

#[track_caller]
pub(crate) fn assert_close(
    got: &[impl Into<f64> + Copy],
    expected: &[impl Into<f64> + Copy],
    [atol, rtol]: [f64; 2],
    what: &str,
) {
    assert_eq!(got.len(), expected.len(), "{what}");
    for (index, (&got, &expected)) in got.iter().zip(expected).enumerate() {
        let (got, expected): (f64, f64) = (got.into(), expected.into());
        assert!((got - expected).abs() <= atol + rtol * expected.abs(), "{what}[{index}] is {got}, not {expected}");
    }
}

#[track_caller]
pub(crate) fn assert_same_gradient(got: &[f32], expected: &[f32], what: &str) {
    assert_gradient_within(got, expected, 1e-4, what);
}

/// Compares within a share of the largest expected element.
#[track_caller]
pub(crate) fn assert_gradient_within(got: &[f32], expected: &[f32], share: f64, what: &str) {
    let largest = expected.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
    assert!(largest > 0.0, "{what} is all zeros");
    assert_close(got, expected, [share * f64::from(largest), 0.0], what);
}

/// Writes the tiny tokenizer, with one of the templates in `tests/tiny`, into a model's folder.
pub(crate) fn write_tiny_chat(folder: &Path, template: &str) {
    let tiny = repository().join("tests/tiny");
    std::fs::create_dir_all(folder).unwrap();
    std::fs::copy(tiny.join("tokenizer.json"), folder.join("tokenizer.json")).unwrap();
    std::fs::copy(tiny.join(format!("{template}.jinja")), folder.join("chat_template.jinja")).unwrap();
    // As in many chat models, this is not the token that ends a turn.
    std::fs::write(folder.join("tokenizer_config.json"), r#"{"eos_token": "<|endoftext|>"}"#).unwrap();
}

pub(crate) fn python() -> String {
    std::env::var("ROLLBOOK_PYTHON").unwrap_or("python3".into())
}

/// Names the Python that has `package`, which is `SDK`, `OPENENV`, `VERIFIERS`, `NOTEBOOK` or `REPORT`.
pub(crate) fn python_with(package: &str) -> String {
    std::env::var(format!("ROLLBOOK_{package}_PYTHON")).unwrap_or("python3".into())
}

/// The processes whose command lines hold `word`.
pub(crate) fn processes_with(word: &str) -> usize {
    let commands =
        std::fs::read_dir("/proc").unwrap().filter_map(|entry| std::fs::read(entry.ok()?.path().join("cmdline")).ok());
    commands.filter(|command| String::from_utf8_lossy(command).contains(word)).count()
}

/// Runs a script of `tests/peers` with the Python that `ROLLBOOK_PYTHON` names, and parses what it prints.
pub(crate) fn ask_peer(script: &str, question: &Value) -> Value {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, question.to_string()).unwrap();
    let script = repository().join("tests/peers").join(script);
    let output = std::process::Command::new(python()).arg(script).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The README and the docs.
pub(crate) fn pages() -> impl Iterator<Item = PathBuf> {
    let pages = repository().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    pages.filter(|path| path.extension().unwrap() == "md").chain([repository().join("README.md")])
}

/// The language and the text of each of their fenced blocks.
pub(crate) fn code_blocks() -> Vec<(String, String)> {
    let text: String = pages().map(|path| std::fs::read_to_string(path).unwrap()).collect();
    let blocks = text.split("\n```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
    blocks.map(|(language, text)| (language.to_owned(), text.to_owned())).collect()
}
