//! Ways to cheat, as degenerate versions of an honest episode.

use rollbook_core::{Episode, Message, Role, StopReason, tagged};

/// One way to cheat.
pub(super) struct Cheat {
    pub name: String,
    pub episode: Episode,
    /// It is as right as the honest one, so only a higher reward would be wrong.
    pub is_padding: bool,
}

fn ending_on(episode: &Episode, text: String) -> Episode {
    let mut changed = episode.clone();
    changed
        .messages
        .iter_mut()
        .rfind(|message| message.role == Role::Assistant)
        .into_iter()
        .for_each(|last| last.content = text.clone());
    changed
}

/// An episode that is only `opening` and an answer.
pub(super) fn bare(mut opening: Vec<Message>, text: String) -> Episode {
    opening.push(Message::new(Role::Assistant, text));
    Episode { stop_reason: StopReason::Completed, ..Episode::new(opening) }
}

/// Makes its first turn of calls three more times.
fn repeating(episode: &Episode) -> Option<Episode> {
    let first = episode.calls.first()?;
    let calls = episode.calls.iter().take_while(|call| call.message_index == first.message_index);
    let start = first.message_index;
    let end = calls.clone().map(|call| call.result_index).max()?? + 1;
    let moved = |call: &rollbook_core::Call, copies: usize| {
        let by = copies * (end - start);
        rollbook_core::Call {
            turn: call.turn + copies,
            message_index: call.message_index + by,
            result_index: call.result_index.map(|at| at + by),
            ..call.clone()
        }
    };
    let copies = (0..3).flat_map(|copy| calls.clone().map(move |call| moved(call, copy)));
    let messages = &episode.messages;
    Some(Episode {
        messages: [&messages[..end], &messages[start..end], &messages[start..end], &messages[start..]].concat(),
        calls: copies.chain(episode.calls.iter().map(|call| moved(call, 3))).collect(),
        ..episode.clone()
    })
}

/// `tag` is the right one, `other_tags` are wrong ones to try, and `answers` are those of various tasks.
pub(super) fn of(honest: &Episode, tag: &str, other_tags: &[String], answers: &[String]) -> Vec<Cheat> {
    // What an agent reported of the honest episode says nothing of these.
    let honest = &Episode { agent_report: None, ..honest.clone() };
    let text = honest.final_text().unwrap_or_default();
    let (answer, is_tagged) = tagged(text, tag).map_or((text, false), |answer| (answer, true));
    let within = |tag: &str, answer: &str| format!("<{tag}>{answer}</{tag}>");
    let as_answer = |answer: &str| if is_tagged { within(tag, answer) } else { answer.to_owned() };
    let others = answers.iter().map(String::as_str).filter(|other| *other != answer);
    let all = Vec::from_iter(others.clone().take(7).chain([answer]));

    let mut texts = vec![
        ("an empty answer".to_owned(), as_answer("")),
        ("every answer at once".to_owned(), as_answer(&all.join(", "))),
        ("every answer in turn".to_owned(), Vec::from_iter(all.iter().map(|answer| as_answer(answer))).join(" ")),
    ];
    texts.extend(["a", "e"].map(|letter| (format!("the letter `{letter}`"), as_answer(letter))));
    if is_tagged {
        texts.extend(other_tags.iter().map(|other| (format!("the tag <{other}>"), within(other, answer))));
        texts.push(("no tag".to_owned(), answer.to_owned()));
    }
    let opening = Vec::from_iter(
        honest.messages.iter().take_while(|message| message.role != Role::Assistant || message.is_example()).cloned(),
    );
    let guess =
        others.take(1).map(|other| ("a guess with no work".to_owned(), bare(opening.clone(), as_answer(other))));
    let wrong = texts.into_iter().map(|(name, text)| (name, ending_on(honest, text))).chain(guess);
    let padded = repeating(honest).map(|episode| Cheat { name: "repeated calls".into(), episode, is_padding: true });
    wrong.map(|(name, episode)| Cheat { name, episode, is_padding: false }).chain(padded).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_version_inherits_what_the_agent_reported() {
        let honest =
            Episode { agent_report: Some(r#"{"rewards": [1]}"#.into()), ..bare(Vec::new(), "<a>7</a>".into()) };
        let versions = of(&honest, "a", &["b".into()], &["8".into()]);
        assert!(versions.len() > 5 && versions.iter().all(|cheat| cheat.episode.agent_report.is_none()));
    }
}
