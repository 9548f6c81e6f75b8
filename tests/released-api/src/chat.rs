//! `rollbook-chat`.

use std::path::Path;

use anyhow::Result;
use rollbook_chat::{Chat, Context, Malformed, Reply, Vocabulary};
use rollbook_core::{Message, Record, ToolCall, ToolSpec, Turn};

#[rustfmt::skip]
mod uses {
    use super::*;

    fn read_context(a: Context) { let _: bool = a.continues; let _: Vec<u32> = a.ids; }
    fn chat_read(a: &Path, b: &[ToolSpec], c: &Record) -> Result<Chat> { Chat::read(a, b, c) }
    fn chat_with_tools<'s>(a: &'s Chat, b: Vec<ToolSpec>) -> Result<Chat> { Chat::with_tools(a, b) }
    fn chat_tools<'s>(a: &'s Chat) -> &'s [ToolSpec] { Chat::tools(a) }
    fn chat_stop_ids<'s>(a: &'s Chat) -> &'s [u32] { Chat::stop_ids(a) }
    fn chat_tool_prompt<'s>(a: &'s Chat) -> Result<Option<String>> { Chat::tool_prompt(a) }
    fn chat_render<'s>(a: &'s Chat, b: &[Message], c: bool) -> Result<String> { Chat::render(a, b, c) }
    fn chat_encode<'s>(a: &'s Chat, b: &str) -> Result<Vec<u32>> { Chat::encode(a, b) }
    fn chat_context<'s>(a: &'s Chat, b: &[Message]) -> Result<Context> { Chat::context(a, b) }
    fn chat_context_after<'s>(a: &'s Chat, b: &[Message], c: Option<usize>) -> Result<Context> { Chat::context_after(a, b, c) }
    fn chat_decode<'s>(a: &'s Chat, b: &[u32]) -> Result<String> { Chat::decode(a, b) }
    fn chat_reply<'s>(a: &'s Chat, b: &[u32]) -> Result<Reply> { Chat::reply(a, b) }
    fn chat_parse<'s>(a: &'s Chat, b: &str) -> Reply { Chat::parse(a, b) }
    fn chat_demonstrate<'s>(a: &'s Chat, b: &[Message]) -> Result<Vec<Turn>> { Chat::demonstrate(a, b) }
    fn read_reply(a: Reply) { let _: Message = a.message; let _: Vec<Result<ToolCall, Malformed>> = a.calls; }
    fn read_malformed(a: Malformed) { let _: String = a.text; let _: String = a.cause; }
    fn vocabulary_from_json(a: &[u8]) -> Result<Vocabulary> { Vocabulary::from_json(a) }
    fn vocabulary_decode<'s>(a: &'s Vocabulary, b: &[u32]) -> Result<String> { Vocabulary::decode(a, b) }
}
