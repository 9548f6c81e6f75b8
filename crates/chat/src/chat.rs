//! From messages to tokens and back, for one model and one set of tools.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use rollbook_core::{BlameInput, Message, Record, Role, ToolSpec, Turn, refuse};
use serde_json::{Value, json};

use crate::harmony;
use crate::reply::Reply;
use crate::sources::Sources;
use crate::template::Template;
use crate::tools::{Syntax, tool_prompt};
use crate::vocabulary::Vocabulary;

/// The chat format of one model, offering one set of tools.
#[derive(Clone)]
pub struct Chat {
    vocabulary: Arc<Vocabulary>,
    template: Arc<Template>,
    tools: Vec<ToolSpec>,
    syntax: Syntax,
    /// The special token with which the template ends an assistant's message.
    closer: String,
    stop_ids: Vec<u32>,
    /// Whether the template starts each turn inside a `<think>` block.
    opens_reasoning: bool,
}

/// The tokens that the next turn needs.
#[derive(Clone, Debug, PartialEq)]
pub struct Context {
    /// If so, `ids` follow the previous turn's sampled tokens. If not, they are the whole context,
    /// because this is the first turn or because the template rewrote what came before.
    pub continues: bool,
    /// The tokens.
    pub ids: Vec<u32>,
}

impl Chat {
    /// Reads the tokenizer and template in a model's folder. `options` are extra template variables.
    pub fn read(folder: &Path, tools: &[ToolSpec], options: &Record) -> Result<Self> {
        let vocabulary = Vocabulary::read(&folder.join("tokenizer.json"))?;
        let settings = read_json(&folder.join("tokenizer_config.json"))?;
        let token = |key: &str| settings[key].as_str().or(settings[key]["content"].as_str());
        let specials = ["bos_token", "eos_token", "pad_token", "unk_token"];
        let mut variables: Record = specials.iter().filter_map(|&key| Some((key.into(), token(key)?.into()))).collect();
        variables.extend(options.clone());

        let place = format!("the chat template in {}", folder.display());
        let template = Template::new(Sources::read(folder, &settings)?, variables).blame(&place)?;
        // With no tools on offer, only imported conversations have calls, and any syntax will do for those.
        let syntax = match Syntax::of(&template) {
            Err(_) if tools.is_empty() => Syntax::Prompted,
            found => found.blame(&place)?,
        };
        let (closer, closer_id) = closer(&template, &vocabulary).blame(&place)?;

        // A chat model's turn often ends on a token other than the `eos_token_id` of its base model.
        let mut stop_ids = vec![closer_id];
        stop_ids.extend(vocabulary.id(harmony::CALL).filter(|_| syntax == Syntax::Harmony));
        stop_ids.extend(token("eos_token").and_then(|token| vocabulary.id(token)));
        for file in ["generation_config.json", "config.json"] {
            let settings = read_json(&folder.join(file))?;
            let ids = settings["text_config"].get("eos_token_id").unwrap_or(&settings["eos_token_id"]);
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            stop_ids.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        let prompt = template.render(vec![json!({"role": "user", "content": "?"})], None, true).blame(&place)?;
        let opens_reasoning = prompt.trim_end().ends_with("<think>");
        let vocabulary = Arc::new(vocabulary);
        let template = Arc::new(template);
        Ok(Self { vocabulary, template, tools: tools.to_vec(), syntax, closer, stop_ids, opens_reasoning })
    }

    /// Gives the same format, offering other tools.
    pub fn with_tools(&self, tools: Vec<ToolSpec>) -> Result<Self> {
        let syntax = if tools.is_empty() { self.syntax } else { Syntax::of(&self.template)? };
        Ok(Self { tools, syntax, ..self.clone() })
    }

    /// The tools that it offers.
    pub fn tools(&self) -> &[ToolSpec] {
        &self.tools
    }

    /// The tokens that end a turn.
    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }

    /// What is appended to the system message, after a blank line, if the template knows no tools.
    pub fn tool_prompt(&self) -> Result<Option<String>> {
        tool_prompt(if self.syntax == Syntax::Prompted { &self.tools } else { &[] })
    }

    /// For a template that knows no tools, or writes no calls: one that takes them as others do, and writes what [`Self::render`] writes.
    pub fn template_with_tool_prompt(&self) -> Result<Option<String>> {
        if self.syntax == Syntax::GraniteList && !self.tools.is_empty() {
            return Ok(Some(self.template.sources.with_listed_calls()));
        }
        Ok(self.tool_prompt()?.map(|_| self.template.sources.with_tool_prompt()))
    }

    /// The conversation as the template writes it. `prompt` appends the opening of an assistant's turn.
    pub fn render(&self, messages: &[Message], prompt: bool) -> Result<String> {
        let (mut messages, mut tools) = self.syntax.write(messages, &self.tools)?;
        messages.iter_mut().chain(tools.iter_mut().flatten()).for_each(|value| self.vocabulary.quote(value));
        self.template.render(messages, tools, prompt)
    }

    /// The token that ends `message`, while it is the last.
    fn closer_of(&self, message: &Message) -> &str {
        if self.syntax == Syntax::Harmony && !message.tool_calls.is_empty() { harmony::CALL } else { &self.closer }
    }

    /// The tokens of rendered text, with none added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.vocabulary.encode(text)
    }

    /// Whether the messages' content alone has over twice `limit` tokens. Tokenizing takes 200 bytes of memory for each
    /// byte of text, so this goes piece by piece, and stops as soon as it knows.
    #[doc(hidden)]
    pub fn is_far_longer_than(&self, messages: &[Message], limit: usize) -> Result<bool> {
        const PIECE_BYTES: usize = 64 << 10;
        let mut count = 0;
        for mut rest in messages.iter().map(|message| message.content.as_str()) {
            while rest.len() > PIECE_BYTES && count / 2 <= limit {
                let (piece, later) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
                count += self.encode(piece)?.len();
                rest = later;
            }
        }
        Ok(count / 2 > limit)
    }

    /// The context of the turn that follows `messages`, continuing from the last assistant message.
    pub fn context(&self, messages: &[Message]) -> Result<Context> {
        self.context_after(messages, messages.iter().rposition(|message| message.role == Role::Assistant))
    }

    /// The same, continuing from the assistant message at `last`, whose tokens the caller has.
    ///
    /// What follows that message is the difference between two renderings, taken from
    /// that message's closing token on. So the separator after it is kept, though it was never sampled.
    pub fn context_after(&self, messages: &[Message], last: Option<usize>) -> Result<Context> {
        let whole = self.render(messages, true)?;
        if let Some(last) = last {
            let answered = self.render(&messages[..=last], false)?;
            let closer = self.closer_of(&messages[last]);
            let end = answered.rfind(closer).context("the template did not close an assistant's message")?;
            let keeps_prompt = whole.starts_with(&self.render(&messages[..last], true)?);
            if keeps_prompt && whole.starts_with(&answered[..end + closer.len()]) {
                // Encoded with the closer, since tokenizers treat the start of a text specially.
                return Ok(Context { continues: true, ids: self.encode(&whole[end..])?.split_off(1) });
            }
        }
        Ok(Context { continues: false, ids: self.encode(&whole)? })
    }

    /// The text of tokens, special ones too.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.vocabulary.decode(ids)
    }

    /// Parses one turn's sampled tokens.
    pub fn reply(&self, sampled_ids: &[u32]) -> Result<Reply> {
        let stop = sampled_ids.split_last().filter(|(last, _)| self.stop_ids.contains(last));
        Ok(self.parse(&self.decode(stop.map_or(sampled_ids, |(_, body)| body))?))
    }

    /// Parses the text of one turn.
    pub fn parse(&self, text: &str) -> Reply {
        let opening = if self.opens_reasoning { "<think>" } else { "" };
        Reply::parse(&format!("{opening}{text}"), self.syntax, &self.tools)
    }

    /// The turns that a policy would have sampled to write the assistant's part of `messages`.
    pub fn demonstrate(&self, messages: &[Message]) -> Result<Vec<Turn>> {
        let mut turns: Vec<Turn> = Vec::new();
        for index in (0..messages.len()).filter(|&index| messages[index].role == Role::Assistant) {
            let context = self.context(&messages[..index])?;
            let mut turn = Turn {
                parent_turn: turns.len().checked_sub(1).filter(|_| context.continues),
                context_ids: context.ids,
                sampled_ids: self.written_by_policy(messages, index)?,
                ..Turn::default()
            };
            if !messages[index].is_imitated() {
                turn.context_ids.append(&mut turn.sampled_ids);
            }
            turns.push(turn);
        }
        Ok(turns)
    }

    /// The tokens of the assistant's message at `index`, after its prompt.
    fn written_by_policy(&self, messages: &[Message], index: usize) -> Result<Vec<u32>> {
        let message = &messages[index];
        let is_harmony = self.syntax == Syntax::Harmony;
        if is_harmony && message.tool_calls.len() > 1 {
            refuse!(
                "message {index} makes {} calls, and this model's turn ends at its first; give each a message",
                message.tool_calls.len()
            );
        }
        // An answer would make harmony's template drop the reasoning of the calls before it.
        let alone = [Message::new(Role::User, "?"), message.clone()];
        let shown = if is_harmony { &alone } else { &messages[..=index] };
        let prompt = self.render(&shown[..shown.len() - 1], true)?;
        let answered = self.render(shown, false)?;
        let closer = self.closer_of(message);
        let Some((text, _)) = answered.strip_prefix(&prompt).and_then(|rest| rest.rsplit_once(closer)) else {
            refuse!("the template writes message {index} in a way that does not continue its own prompt");
        };
        Ok(self.encode(&format!("{closer}{text}{closer}"))?.split_off(1))
    }
}

/// A file that the model lacks reads as null.
fn read_json(path: &Path) -> Result<Value> {
    if !path.exists() {
        return Ok(Value::Null);
    }
    serde_json::from_slice(&std::fs::read(path).blame(path.display())?).blame(path.display())
}

fn closer(template: &Template, vocabulary: &Vocabulary) -> Result<(String, u32)> {
    let messages =
        vec![json!({"role": "user", "content": "?"}), json!({"role": "assistant", "content": "probe_answer"})];
    let text = template.render(messages, None, false)?;
    let closer = text.split_once("probe_answer").and_then(|(_, rest)| vocabulary.first_special(rest));
    closer.context("it does not end an assistant's message with a special token")
}
