//! The `[agent]` section of a pipeline file.

use std::path::Path;

use indexmap::IndexMap;
use rollbook_core::sections;
use rollbook_remote::files_named;
use serde_json::{Value, json};

sections! {
    /// Your own agent, which reaches the policy through the gateway. Set `command` or `url`.
    pub AgentSettings {
        /// A program and its arguments. It runs once for each episode, and gets the task on standard input.
        command: Vec<String> = Vec::new(),
        /// Start `command` only once, as a server on the loopback port in `$PORT`, and post each task to its `/rollout`.
        persistent: bool = false,
        /// An address to post each task to.
        url: Option<String> = None,
        /// The variable that holds a bearer token for `url`.
        api_key_env: Option<String> = None,
        /// The agent answers the post at once, and reports the episode's end later. An answer of 202 says the same.
        background: bool = false,
        /// The names by which the agent asks for the policy, beside `default`. Calls to any other are [not trained on](agents.md#other-models).
        policy_models: Vec<String> = Vec::new(),
        /// The agent's other models, such as its judge, by name. Calls to them are passed on.
        other_models: IndexMap<String, OtherModelSettings> = IndexMap::new(),
        /// Where the gateway listens. Port 0 is any that is free.
        listen: String = "127.0.0.1:0".into(),
        /// The gateway's address as the agent sees it, if that is not `listen`.
        gateway_url: Option<String> = None,
        /// The size of one request to the gateway.
        max_request_bytes: usize = 16 << 20,
    }

    /// The server of a model that is not the policy.
    pub OtherModelSettings {
        /// Its base URL, such as `https://api.openai.com/v1`.
        url: String = String::new(),
        /// The variable that holds its key.
        api_key_env: Option<String> = None,
    }
}

impl AgentSettings {
    /// What identifies the agent; `None` if there is none. Of one behind a URL, nothing is known.
    pub fn identity(&self, folder: &Path) -> Option<Value> {
        (self.url.is_some() || !self.command.is_empty()).then(|| json!(files_named(&self.command, folder)))
    }
}
