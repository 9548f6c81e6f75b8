//! A domain folder of SOP-Bench, as it is published.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rollbook_core::{BlameInput, Record, refuse};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::records::read_records;

/// One domain.
pub struct SopBench {
    /// The procedure, which is the system message.
    pub procedure: String,
    /// The tag that it asks the answer to be in.
    pub tag: String,
    /// The file of its tools.
    pub specs: PathBuf,
    /// The file of their responses, if it has been added.
    pub recordings: Option<PathBuf>,
    folder: PathBuf,
}

#[derive(Deserialize)]
struct Metadata {
    output_columns: Vec<String>,
    input_columns: Option<Vec<String>>,
}

fn read_text(path: &Path) -> Result<String> {
    Ok(rollbook_core::read_text(path).blame(path.display())?.replace("\r\n", "\n"))
}

impl SopBench {
    /// Reads the procedure, and none of the tasks.
    pub fn read(folder: &Path) -> Result<Self> {
        let procedure = read_text(&folder.join("sop.txt"))?;
        let is_name = |name: &&str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let Some(tag) = procedure.rsplit('<').find_map(|rest| Some(rest.split_once('>')?.0).filter(is_name)) else {
            refuse!("{}: it names no tag for the answer, such as <final_output>", folder.join("sop.txt").display());
        };
        let recordings = Some(folder.join("recorded.jsonl")).filter(|path| path.exists());
        Ok(Self {
            tag: tag.to_owned(),
            procedure,
            specs: folder.join("toolspecs.json"),
            recordings,
            folder: folder.to_owned(),
        })
    }

    /// Rows of `task_id`, which counts from 0, `prompt`, `expected` and the input columns. The table's other columns
    /// are what the tools find out, and so would give the answer away.
    pub fn tasks(&self) -> Result<Vec<Record>> {
        let path = self.folder.join("metadata.json");
        let Metadata { output_columns, input_columns } =
            serde_json::from_str(&read_text(&path)?).blame(path.display())?;
        let required = Vec::from_iter(output_columns.iter().chain(input_columns.iter().flatten()).map(String::as_str));
        let shows_object = self
            .procedure
            .split(&format!("<{}>", self.tag))
            .skip(1)
            .any(|rest| rest.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"')));
        let rows = read_records(&self.folder.join("test_set_with_outputs.csv"), &required)?.into_iter().enumerate();
        let tasks = rows.map(|(number, (_, mut row))| {
            let mut answer = Record::from_iter(
                output_columns.iter().map(|name| (name.clone(), row.shift_remove(name).unwrap_or_default())),
            );
            let expected = match &output_columns[..] {
                [only] if !shows_object => answer.shift_remove(only).unwrap_or_default(),
                _ => answer.into(),
            };
            row.retain(|name, _| input_columns.as_ref().is_none_or(|inputs| inputs.contains(name)));
            let lines = Vec::from_iter(
                row.iter().map(|(name, value)| format!("{name}: {}", value.as_str().unwrap_or_default())),
            );
            let own = [
                ("task_id", json!(number.to_string())),
                ("prompt", Value::from(lines.join("\n"))),
                ("expected", expected),
            ];
            row.extend(own.map(|(name, value)| (name.to_owned(), value)));
            row
        });
        Ok(tasks.collect())
    }
}
