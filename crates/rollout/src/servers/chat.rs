//! Any OpenAI-compatible chat endpoint. It gives text, and no tokens.

use anyhow::{Context, Result, bail};
use rollbook_chat::Reply;
use rollbook_core::{Finish, Request, value_at};
use serde_json::json;

use super::{Served, seed};
use crate::openai::{read_message, write_messages};
use crate::recorder::Prompt;

impl Served<'_> {
    /// `strays` are the messages that answer malformed calls.
    pub(crate) fn converse(
        &self,
        prompt: &Prompt<'_>,
        strays: &[usize],
        request: Request<'_>,
    ) -> Result<(Reply, Finish)> {
        let server = self.server;
        let tools = prompt.chat.tools();
        let mut body = json!({
            "model": server.model,
            "messages": write_messages(prompt.messages, strays),
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "seed": seed(request),
        });
        // OpenAI itself refuses `top_k` and empty lists, and for some models `max_tokens`.
        let optional = [
            ("top_k", json!(request.sampling.top_k), request.sampling.top_k > 0),
            ("max_tokens", json!(request.max_tokens), !server.request.contains_key("max_completion_tokens")),
            (
                "tools",
                tools.iter().map(|tool| json!({"type": "function", "function": tool})).collect(),
                !tools.is_empty(),
            ),
            ("stop", json!(prompt.stops), !prompt.stops.is_empty()),
        ];
        optional.into_iter().filter(|(.., is_sent)| *is_sent).for_each(|(name, value, _)| body[name] = value);
        server.request.iter().for_each(|(name, value)| body[name] = value.clone());

        let answer = server.endpoint.post("", &body, Some(request.deadline))?;
        let choice = value_at(&answer, "choices.0")
            .with_context(|| format!("the answer is not a chat completion: {:.300}", answer.to_string()))?;
        let finish = match choice["finish_reason"].as_str() {
            None | Some("stop" | "eos" | "tool_calls" | "function_call") => Finish::Stop,
            Some("length") => Finish::Length,
            Some(other) => bail!("the sampler ended a turn with `{other:.100}`"),
        };
        Ok((read_message(&choice["message"])?, finish))
    }
}
