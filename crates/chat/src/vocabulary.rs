//! The tokenizer, and keeping its special tokens out of text that only quotes them.

use std::path::Path;

use anyhow::{Error, Result};
use rollbook_core::BlameInput;
use serde_json::Value;
use tokenizers::Tokenizer;

/// Marks a place that no token may span. It is a Unicode noncharacter, reserved for internal use.
const SEAM: char = '\u{FDD0}';

/// A model's tokenizer.
pub struct Vocabulary {
    tokenizer: Tokenizer,
    /// The tokens that structure a conversation, with their ids.
    specials: Vec<(String, u32)>,
}

impl Vocabulary {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Self::from_json(&std::fs::read(path).blame(path.display())?).blame(path.display())
    }

    /// Reads the content of a `tokenizer.json`.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        let mut tokenizer = Tokenizer::from_bytes(json).map_err(Error::from_boxed)?;
        // A tokenizer file can ask for both, and either would silently change a prompt.
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
        let added = tokenizer.get_added_tokens_decoder().into_iter();
        let mut specials: Vec<_> =
            added.filter(|(_, token)| token.special).map(|(id, token)| (token.content, id)).collect();
        specials.sort();
        Ok(Self { tokenizer, specials })
    }

    pub(crate) fn id(&self, token: &str) -> Option<u32> {
        self.tokenizer.token_to_id(token)
    }

    /// The first special token in `text`, and its id.
    pub(crate) fn first_special(&self, text: &str) -> Option<(String, u32)> {
        let found = self.specials.iter().filter_map(|special| Some((text.find(&special.0)?, special)));
        found.min().map(|(_, special)| special.clone())
    }

    /// Puts a seam inside every special token that `value` quotes, so that it is encoded as plain
    /// text. Otherwise a tool's output could close its own message and speak as another role.
    pub(crate) fn quote(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.quote_text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.quote(item)),
            Value::Object(fields) => {
                for (mut key, mut field) in std::mem::take(fields) {
                    self.quote_text(&mut key);
                    self.quote(&mut field);
                    fields.insert(key, field);
                }
            }
            _ => {}
        }
    }

    fn quote_text(&self, text: &mut String) {
        for (special, _) in &self.specials {
            if let Some(first) = special.chars().next().filter(|_| text.contains(special)) {
                *text = text.replace(special, &format!("{first}{SEAM}{}", &special[first.len_utf8()..]));
            }
        }
    }

    pub(crate) fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for piece in text.split(SEAM) {
            ids.extend(self.tokenizer.encode_fast(piece, false).map_err(Error::from_boxed)?.get_ids());
        }
        Ok(ids)
    }

    /// The text of tokens, special ones too.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, false).map_err(Error::from_boxed)
    }

    /// The text of those tokens that are not special.
    pub fn decode_plain(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, true).map_err(Error::from_boxed)
    }
}
