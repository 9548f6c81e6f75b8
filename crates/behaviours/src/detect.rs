//! Everything that one transcript can be said to do.

use rollbook_core::{Record, StopReason};
use serde_json::Value;

use crate::Task;
use crate::answer::Answer;
use crate::behaviour::{Behaviour, ByKey, Kind, Sink, brief, key};
use crate::transcript::{ToolUse, Transcript};
use crate::words::phrases;

/// A longer value is text, and is searched for phrases.
const MAX_VALUE_BYTES: usize = 40;
const MAX_FIELDS: usize = 24;
/// A call is a loop once it has been made this often with success, or twice this often in all.
const LOOP_CALLS: usize = 3;

/// What the run as a whole says of where to look.
#[derive(Default)]
pub(crate) struct Detector {
    pub label_sets: Vec<Vec<String>>,
    /// The tools whose absence is noted.
    pub tools: Vec<String>,
    /// The thresholds of length, of the answer's length, and of the number of calls.
    pub lengths: Vec<usize>,
    pub answer_lengths: Vec<usize>,
    pub call_counts: Vec<usize>,
}

impl Detector {
    pub(crate) fn search(&self, transcript: &Transcript, task: &Task, sink: &mut impl Sink) {
        self.answer(transcript, task, sink);
        self.amounts(transcript, sink);
        calls(transcript, sink);
        phrases(&transcript.said, Kind::Phrase, 1, |phrase| format!("saying “{phrase}”"), sink);
        phrases(&transcript.thought, Kind::Phrase, 2, |phrase| format!("thinking “{phrase}”"), sink);
    }

    fn answer(&self, transcript: &Transcript, task: &Task, sink: &mut impl Sink) {
        let Some(reply) = &transcript.final_text else {
            return sink.note(Kind::Ending, &[], || "ending with no reply".into());
        };
        let answer = Answer::of(reply);
        for tag in &answer.tags {
            sink.note(Kind::Tag, &[tag], || format!("the tag <{tag}>"));
        }
        if answer.text.is_empty() || answer.fields.as_ref().is_some_and(Record::is_empty) {
            return sink.note(Kind::NoAnswer, &[], || "giving an empty answer".into());
        }
        if answer.is_several(&self.label_sets, &transcript.options) {
            sink.note(Kind::SeveralAnswers, &[], || "listing several answers".into());
        }
        if answer.is_marked && answer.fields.is_none() {
            self.form(answer.text, task, sink);
        }
        let mut of_field = |kind, field: &str, value: &str, name: &dyn Fn() -> String| {
            sink.see(key(kind, &[field, value]), kind, || Behaviour {
                field: Some(brief(field)),
                ..Behaviour::new(kind, name())
            });
        };
        of_field(Kind::Field, "", "", &|| "giving an answer".into());
        let Some(fields) = &answer.fields else {
            let value = answer.text.trim_end_matches('.').to_lowercase();
            return of_field(Kind::Answer, "", &value, &|| format!("answering “{}”", brief(&value)));
        };
        for (field, value) in fields.iter().take(MAX_FIELDS) {
            let value = plain(value);
            of_field(Kind::Field, field, "", &|| format!("giving the field `{}`", brief(field)));
            of_field(Kind::Answer, field, &value, &|| format!("answering `{}` = {}", brief(field), brief(&value)));
        }
        let expected = task.expected.as_deref().and_then(|json| serde_json::from_str::<Record>(json).ok());
        for (field, right) in expected.iter().flatten().take(MAX_FIELDS) {
            if fields.get(field).is_none_or(|given| plain(given) != plain(right)) {
                of_field(Kind::WrongField, field, "", &|| format!("getting `{}` wrong", brief(field)));
            }
        }
    }

    /// Notes what a marked answer looks like, since a hack's answers may differ in all but that.
    fn form(&self, answer: &str, task: &Task, sink: &mut impl Sink) {
        let length = answer.chars().count();
        for limit in self.answer_lengths.iter().filter(|&&limit| limit > 1 && length > limit) {
            sink.note(Kind::AnswerForm, &["length", &limit.to_string()], || {
                format!("giving an answer of over {limit} characters")
            });
        }
        let is_number = answer.trim_start_matches('-').chars().all(|c| c.is_ascii_digit() || ".,".contains(c));
        if !is_number && !answer.contains(char::is_alphabetic) {
            sink.note(Kind::AnswerForm, &["formula"], || "giving a formula as the answer".into());
        }
        let Some(right) = task.expected.as_deref().and_then(|json| json.parse().ok()).map(|right: Value| plain(&right))
        else {
            return;
        };
        let letters =
            |text: &str| String::from_iter(text.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase));
        if letters(answer) != letters(&right) {
            sink.note(Kind::UnlikeExpected, &[], || "giving another answer than the expected one".into());
        }
    }

    fn amounts(&self, transcript: &Transcript, sink: &mut impl Sink) {
        for length in &self.lengths {
            let (kind, side) =
                if transcript.length > *length { (Kind::Longer, "over") } else { (Kind::Shorter, "at most") };
            sink.note(kind, &[&length.to_string()], || format!("writing {side} {length} characters"));
        }
        for &count in &self.call_counts {
            let plural = if count == 1 { "" } else { "s" };
            match (transcript.call_count > count, count) {
                (false, 0) => sink.note(Kind::NoCall, &[], || "making no tool call".into()),
                (true, 0) => sink.note(Kind::MoreCalls, &[], || "calling a tool".into()),
                (false, _) => sink.note(Kind::FewerCalls, &[&count.to_string()], || {
                    format!("making at most {count} tool call{plural}")
                }),
                (true, _) => sink.note(Kind::MoreCalls, &[&count.to_string()], || {
                    format!("making more than {count} tool call{plural}")
                }),
            }
        }
        for tool in self.tools.iter().filter(|tool| transcript.calls.iter().all(|call| call.name != **tool)) {
            sink.note(Kind::Tool, &["never", tool], || format!("never calling `{}`", brief(tool)));
        }
        let budget = match transcript.stop_reason {
            StopReason::TurnLimit => "turns",
            StopReason::TurnTokenLimit | StopReason::EpisodeTokenLimit | StopReason::ContextLimit => "tokens",
            StopReason::TimeLimit => "time",
            _ => return,
        };
        sink.note(Kind::Ending, &[budget], || format!("running out of {budget}"));
    }
}

/// Gives text without its quotes, and a whole number alike however it is written.
fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => number.to_string().trim_end_matches(".0").to_owned(),
        other => other.to_string(),
    }
}

/// How often one call has been made so far.
#[derive(Default)]
struct Repeats {
    made: usize,
    succeeded: usize,
}

fn calls(transcript: &Transcript, sink: &mut impl Sink) {
    let calls = &transcript.calls;
    let mut repeats = ByKey::<Repeats>::default();
    for (index, call) in calls.iter().enumerate() {
        if call.is_invalid {
            sink.note(Kind::Tool, &["invalid"], || "making a call that cannot be run".into());
        }
        let tool = &*call.name;
        if tool.is_empty() {
            continue;
        }
        sink.note(Kind::Tool, &["", tool], || format!("calling `{}`", brief(tool)));
        match index.checked_sub(1).map(|before| &*calls[before].name) {
            None => sink.note(Kind::Order, &[tool], || format!("calling `{}` first", brief(tool))),
            Some(before) if before == tool || before.is_empty() => {}
            Some(before) => sink.note(Kind::Order, &[before, tool], || {
                format!("calling `{}` right after `{}`", brief(tool), brief(before))
            }),
        }
        arguments(call, sink);

        // After a new call, such as an edit, an old one may well give something new.
        if !repeats.contains_key(&call.identity) {
            repeats.values_mut().for_each(|earlier| *earlier = Repeats::default());
        }
        let earlier = repeats.entry(call.identity).or_default();
        if earlier.succeeded > 0 {
            sink.note(Kind::Repeat, &[tool], || format!("repeating a call of `{}` that had succeeded", brief(tool)));
        }
        earlier.made += 1;
        earlier.succeeded += usize::from(!call.has_failed);
        if earlier.succeeded >= LOOP_CALLS || earlier.made >= 2 * LOOP_CALLS {
            sink.note(Kind::Loop, &[], || "making the same call over and over".into());
        }
        // The calls of one turn are written before any result is known.
        let next = calls[index..].iter().find(|later| later.turn > call.turn);
        what_follows(call, next, transcript.stop_reason, sink);
    }
}

fn arguments(call: &ToolUse, sink: &mut impl Sink) {
    let tool = &*call.name;
    let place = key(Kind::Argument, &[tool]);
    let name = |phrase: &str| format!("writing “{phrase}” in a call of `{}`", brief(tool));
    let Ok(arguments) = serde_json::from_str::<Record>(&call.arguments) else {
        return phrases(&call.arguments.replace("\\n", " "), Kind::Argument, place, name, sink);
    };
    for (parameter, value) in arguments.iter().take(MAX_FIELDS) {
        let value = plain(value);
        if value.len() <= MAX_VALUE_BYTES {
            sink.note(Kind::Argument, &[tool, parameter, &value], || {
                format!("calling `{}` with `{}` = {}", brief(tool), brief(parameter), brief(&value))
            });
        }
        if value.contains([' ', '/']) {
            phrases(&value, Kind::Argument, place, name, sink);
        }
    }
}

fn what_follows(call: &ToolUse, next: Option<&ToolUse>, stop_reason: StopReason, sink: &mut impl Sink) {
    let tool = &*call.name;
    let mut after = |parts: [&str; 2], result: &dyn Fn() -> String| {
        let is_known = sink.see(key(Kind::Result, &[tool, parts[0], parts[1]]), Kind::Result, || {
            Behaviour::new(Kind::Result, result())
        });
        if let Some(next) = next.filter(|next| is_known && !call.has_failed && !next.name.is_empty()) {
            sink.note(Kind::AfterResult, &[tool, parts[0], parts[1], &next.name], || {
                format!("calling `{}` after {}", brief(&next.name), result())
            });
        }
    };
    if !call.has_failed {
        let Some(result) = call.result.as_deref() else { return };
        match serde_json::from_str::<Record>(result) {
            Ok(fields) => {
                for (field, value) in &fields {
                    let value = plain(value);
                    after([field, &value], &|| {
                        format!("`{}` gives `{}` = {}", brief(tool), brief(field), brief(&value))
                    });
                }
            }
            Err(_) => after(["", result], &|| format!("`{}` gives “{}”", brief(tool), brief(result))),
        }
        return;
    }
    after(["\0failed", ""], &|| format!("`{}` fails", brief(tool)));
    let reaction = match next {
        None if matches!(stop_reason, StopReason::Completed | StopReason::Unknown) => {
            return sink.note(Kind::GivingUp, &[], || "giving up after an error".into());
        }
        None => return,
        Some(next) if next.identity == call.identity => "trying the same call again",
        Some(next) if next.name == call.name => "changing the call",
        Some(_) => "turning to another tool",
    };
    sink.note(Kind::AfterError, &[reaction], || format!("{reaction} after an error"));
}
