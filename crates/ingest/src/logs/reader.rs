//! From a file's records to its rollouts. A record can hold several, and one can be spread over several records.

use std::collections::BTreeMap;

use anyhow::Result;
use rollbook_core::{BadInput, BlameInput, Record, value_at};
use serde_json::Value;

use super::files::Container;
use super::formats::{self, Source, Split};
use super::path_hints::PathHints;
use super::scan::{self, Found, NoRecords};
use super::{Contents, Format, Layout, LogFile, Logged, Unreadable, archive, format};
use crate::fields::without_secrets;
use crate::parquet;

/// Takes each rollout of a file, or why a record gives none.
pub(super) type Visit<'a> = dyn FnMut(Result<Logged, Unreadable>) -> Result<()> + 'a;

/// The spans of one trace that have been read so far.
struct Trace {
    line: usize,
    format: Format,
    spans: Vec<Value>,
}

struct Reader<'a, 'v> {
    file: &'a LogFile,
    container: Container,
    hints: PathHints,
    layout: &'a Layout,
    visit: &'a mut Visit<'v>,
    /// Some recorders write the whole conversation again after each step. Only the last is an episode.
    latest_snapshots: BTreeMap<String, Logged>,
    traces: BTreeMap<String, Trace>,
    /// The header of a record that held a whole file's rollouts.
    header: Record,
    empty_traces: usize,
    unfinished_traces: usize,
}

pub(super) fn read(file: &LogFile, layout: &Layout, visit: &mut Visit<'_>) -> Result<Contents> {
    let mut reader = Reader {
        file,
        container: file.container().blame(file.path.display())?,
        hints: PathHints::of(&file.path),
        layout,
        visit,
        latest_snapshots: BTreeMap::new(),
        traces: BTreeMap::new(),
        header: Record::new(),
        empty_traces: 0,
        unfinished_traces: 0,
    };
    let mut left_out = Vec::new();
    let mut envelope = match reader.container {
        Container::Json => scan::records(file, layout.records_at.as_deref(), &mut |found| reader.record(found))?,
        Container::Zip => archive::samples(file, &mut |found| reader.record(found))?,
        Container::Parquet => {
            let columns = reader.rows()?;
            left_out.extend(columns.iter().map(|name| format!("the column `{name}`, whose type cannot be read")));
            Record::new()
        }
    };
    reader.finish()?;
    if reader.empty_traces > 0 {
        left_out.push(format!("{} traces that record no model's messages", reader.empty_traces));
    }
    if reader.unfinished_traces > 0 {
        left_out.push(format!("{} traces whose root span is not in the file yet", reader.unfinished_traces));
    }
    envelope.append(&mut reader.header);
    Ok(Contents { envelope: without_secrets(envelope), left_out })
}

impl Reader<'_, '_> {
    /// Reads a Parquet file, and gives the columns that it passed over.
    fn rows(&mut self) -> Result<Vec<String>> {
        let table = match parquet::read(&self.file.path, &[]) {
            Ok(table) => table,
            Err(cause) => {
                let error = cause.context(BadInput(self.file.path.display().to_string()));
                // In a folder it may be no log at all, or one that is still being written.
                return (self.visit)(Err(Unreadable { error, is_foreign: true })).map(|()| Vec::new());
            }
        };
        for (line, row) in table.rows {
            self.record(Found { line, record: Ok(row.into()), envelope: &Record::new() })?;
        }
        Ok(table.passed_over)
    }

    fn reject(&mut self, line: usize, cause: anyhow::Error, is_foreign: bool) -> Result<()> {
        let unit = match self.container {
            Container::Json => "line",
            Container::Parquet => "row",
            Container::Zip => "sample",
        };
        let error = cause.context(BadInput(format!("{}, {unit} {line}", self.file.path.display())));
        (self.visit)(Err(Unreadable { error, is_foreign }))
    }

    fn record(&mut self, Found { line, record, envelope }: Found<'_>) -> Result<()> {
        let mut record = match record {
            Ok(record) => record,
            Err(cause) => {
                let is_foreign = cause.is::<NoRecords>();
                return self.reject(line, cause, is_foreign);
            }
        };
        if let Some(rows) = formats::rows_of_table(&mut record) {
            return rows.into_iter().try_for_each(|row| self.record(Found { line, record: Ok(row), envelope }));
        }
        let recognised = Format::recognise(&record, self.layout, &self.hints);
        let is_foreign = recognised.is_none()
            || self.layout.messages_at.as_ref().is_some_and(|path| value_at(&record, path).is_none());
        let Some(format) = self.layout.format.or(recognised) else {
            return self.reject(line, format::advice(&record, self.layout), true);
        };
        match formats::split(format, record, line) {
            Split::Rollouts(items) => {
                items.into_iter().try_for_each(|item| self.rollout(item, format, line, envelope, is_foreign))
            }
            Split::Log { header, items } => {
                items.into_iter().try_for_each(|item| self.rollout(item, format, line, &header, is_foreign))?;
                self.header = header;
                Ok(())
            }
            Split::Spans(spans) => {
                for (trace_id, span) in spans {
                    self.traces.entry(trace_id).or_insert(Trace { line, format, spans: Vec::new() }).spans.push(span);
                }
                Ok(())
            }
        }
    }

    fn rollout(&mut self, item: Value, format: Format, line: usize, envelope: &Record, is_foreign: bool) -> Result<()> {
        let environment = item.get("env_index").filter(|_| item.get("step").is_some()).map(Value::to_string);
        let source = Source { file: self.file, hints: &self.hints, layout: self.layout, envelope, line };
        let logged = match Logged::read(item, format, &source) {
            Ok(logged) => logged,
            Err(cause) if cause.is::<super::model_calls::NoMessages>() => {
                self.empty_traces += 1;
                return Ok(());
            }
            Err(cause) => return self.reject(line, cause, is_foreign),
        };
        let Some(environment) = environment else { return (self.visit)(Ok(logged)) };
        let finished =
            self.latest_snapshots.remove(&environment).filter(|earlier| !logged.imported.extends(&earlier.imported));
        self.latest_snapshots.insert(environment, logged);
        finished.map_or(Ok(()), |finished| (self.visit)(Ok(finished)))
    }

    fn finish(&mut self) -> Result<()> {
        // A root span is written last. So where others have one, a trace without it is still running.
        let has_root = |trace: &Trace| {
            trace.spans.iter().filter_map(Value::as_object).any(|span| formats::otel::parent(span).is_none())
        };
        let mut traces = std::mem::take(&mut self.traces);
        if traces.values().any(|trace| trace.format == Format::OpenTelemetry && has_root(trace)) {
            self.unfinished_traces = traces.extract_if(.., |_, trace| !has_root(trace)).count();
        }
        for (trace_id, Trace { line, format, spans }) in traces {
            let item = serde_json::json!({"trace_id": trace_id, "observations": spans});
            self.rollout(item, format, line, &Record::new(), false)?;
        }
        std::mem::take(&mut self.latest_snapshots).into_values().try_for_each(|last| (self.visit)(Ok(last)))
    }
}
