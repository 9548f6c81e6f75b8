//! What an agent is told: its task, and the variables by which SDKs find the gateway.

use std::process::Command;

use rollbook_core::Sampling;
use serde_json::{Value, json};

use crate::Start;
use crate::gateway::trajectory_id;

/// With these, SDKs send no trace to their makers. One would hold the episode, and be signed with its key.
const NO_TRACING: [(&str, &str); 10] = [
    ("OPENAI_AGENTS_DISABLE_TRACING", "1"),
    ("LANGSMITH_TRACING", "false"),
    ("LANGSMITH_TRACING_V2", "false"),
    ("LANGCHAIN_TRACING", "false"),
    ("LANGCHAIN_TRACING_V2", "false"),
    ("LOGFIRE_SEND_TO_LOGFIRE", "false"),
    ("OTEL_SDK_DISABLED", "true"),
    ("CREWAI_DISABLE_TELEMETRY", "true"),
    ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
    ("DO_NOT_TRACK", "1"),
];

/// How one attempt at a rollout reaches the gateway.
pub(super) struct Access {
    pub gateway: String,
    /// The rollout's id, as it stands in a URL.
    pub id: String,
    /// Each attempt has its own, so a late call from an earlier one reaches nothing.
    pub key: String,
}

impl Access {
    pub(super) fn new(gateway: String, rollout_id: &str) -> Self {
        Self { gateway, id: rollout_id.replace('/', "."), key: uuid::Uuid::new_v4().simple().to_string() }
    }

    /// Anthropic's clients add `/v1` themselves.
    fn root_url(&self) -> String {
        format!("{}/rollouts/{}", self.gateway, self.id)
    }

    fn base_url(&self) -> String {
        format!("{}/v1", self.root_url())
    }

    /// Writes the task. The fields from `instance` on are those of SageMaker's two shapes.
    pub(super) fn assignment(&self, start: &Start<'_>, sampling: Sampling, tokens_per_turn: usize) -> Value {
        let task = start.task;
        let gateway = &self.gateway;
        let messages =
            task.opening().into_iter().map(|message| json!({"role": message.role, "content": message.content}));
        let trajectory = trajectory_id(&self.id, &self.key);
        let Sampling { temperature, top_p, .. } = sampling;
        json!({
            "rollout_id": start.id,
            "task_id": task.task_id,
            "system": task.system,
            "prompt": task.prompt,
            "messages": Value::from_iter(messages),
            "input": task.input,
            "base_url": self.base_url(),
            "api_key": self.key,
            "instance": task.input,
            "metadata": {
                "jobArn": "rollbook",
                "rolloutId": trajectory,
                "job_arn": "rollbook",
                "trajectory_id": trajectory,
                "endpoint": gateway,
            },
            "inferenceParams": {"temperature": temperature, "topP": top_p, "maxTokens": tokens_per_turn},
            "inference_params": {"temperature": temperature, "top_p": top_p, "max_tokens": tokens_per_turn},
            "model_name": "default",
            "model_endpoint": gateway,
        })
    }

    /// Points the SDKs of a process that plays this one episode at the gateway.
    pub(super) fn set_variables(&self, command: &mut Command) {
        command.envs(["OPENAI_BASE_URL", "OPENAI_API_BASE"].map(|name| (name, self.base_url())));
        command.envs(
            ["ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"].map(|name| (name, self.root_url())),
        );
        command.envs(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"].map(|name| (name, &self.key)));
        command.env_remove("ANTHROPIC_AUTH_TOKEN");
    }
}

/// Sets the variables that hold for every episode.
pub(super) fn set_shared_variables(command: &mut Command, gateway: &str) {
    let direct = format!("127.0.0.1,{}", std::env::var("no_proxy").or(std::env::var("NO_PROXY")).unwrap_or_default());
    command.env("NO_PROXY", &direct).env("no_proxy", direct);
    command.env("RFT_RUNTIME_ENDPOINT", gateway).envs(NO_TRACING);
}
