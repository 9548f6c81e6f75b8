//! `rollbook-rollout`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rollbook_chat::Chat;
use rollbook_core::{Episode, Record, Sampler, Sampling, Task};
use rollbook_env::Environment;
use rollbook_rollout::{
    Agent, AgentSettings, Budgets, Harness, Policy, PolicyServer, SamplerKind, SamplerSettings, Served, Server, Start,
};
use serde_json::Value;

#[rustfmt::skip]
mod uses {
    use super::*;

    fn read_agent_settings(a: AgentSettings) { let _: Vec<String> = a.command; let _: bool = a.persistent; let _: Option<String> = a.url; let _: Option<String> = a.api_key_env; let _: bool = a.background; let _: String = a.listen; let _: Option<String> = a.gateway_url; let _: usize = a.max_request_bytes; }
    fn agent_settings_identity<'s>(a: &'s AgentSettings, b: &Path) -> Option<Value> { AgentSettings::identity(a, b) }
    fn agent_new(a: &AgentSettings, b: &Path) -> Result<Agent> { Agent::new(a, b) }
    fn agent_gateway_url<'s>(a: &'s Agent) -> String { Agent::gateway_url(a) }
    fn agent_wake<'s>(a: &'s Agent) -> Result<()> { Agent::wake(a) }
    fn policy_server_listen(a: &str, b: &str) -> Result<PolicyServer> { PolicyServer::listen(a, b) }
    fn policy_server_address<'s>(a: &'s PolicyServer) -> SocketAddr { PolicyServer::address(a) }
    fn policy_server_serve<'s>(a: &'s PolicyServer, b: &mut dyn Sampler, c: &Chat, d: Sampling, e: Budgets, f: &(dyn Fn() -> bool + Sync)) { PolicyServer::serve(a, b, c, d, e, f) }
    fn read_budgets(a: Budgets) { let _: usize = a.turns; let _: usize = a.tokens_per_turn; let _: usize = a.tokens_per_episode; let _: usize = a.invalid_calls; let _: Duration = a.time; }
    fn match_policy<'a>(a: Policy<'a>) { match a { Policy::Local { .. } | Policy::Served { .. } => {} } }
    fn read_start<'a>(a: Start<'a>) { let _: &'a str = a.id; let _: &'a Task = a.task; let _: u64 = a.seed; }
    fn read_harness<'a>(a: Harness<'a>) { let _: &'a Chat = a.chat; let _: &'a Environment = a.environment; let _: Option<&'a Agent> = a.agent; let _: Sampling = a.sampling; let _: Budgets = a.budgets; }
    fn harness_play<'s, 'x>(a: &'s Harness<'x>, b: Policy<'_>, c: &[Start<'_>]) -> Vec<Episode> { <Harness<'x>>::play(a, b, c) }
    fn match_sampler_kind(a: SamplerKind) { match a { SamplerKind::BuiltIn { .. } | SamplerKind::Vllm { .. } | SamplerKind::Sglang { .. } | SamplerKind::LlamaCpp { .. } | SamplerKind::Chat { .. } => {} } }
    fn read_served<'a>(a: Served<'a>) { let _: &'a Server = a.server; let _: Option<&'a str> = a.adapter; let _: usize = a.context_length; }
    fn read_sampler_settings(a: SamplerSettings) { let _: SamplerKind = a.kind; let _: Option<String> = a.url; let _: Option<String> = a.model; let _: Option<String> = a.api_key_env; let _: PathBuf = a.adapter_folder; let _: Option<PathBuf> = a.server_adapter_folder; let _: f64 = a.max_probe_gap; let _: bool = a.sleep; let _: Record = a.request; let _: f64 = a.max_seconds; let _: u32 = a.max_retries; let _: usize = a.max_concurrency; let _: Option<f64> = a.max_requests_per_second; }
    fn sampler_kind_is_fixed(a: SamplerKind) -> bool { SamplerKind::is_fixed(a) }
    fn sampler_kind_loads_adapters(a: SamplerKind) -> bool { SamplerKind::loads_adapters(a) }
    fn server_new(a: &SamplerSettings, b: &str) -> Result<Option<Server>> { Server::new(a, b) }
    fn server_load<'s>(a: &'s Server, b: &str, c: &str) -> Result<()> { Server::load(a, b, c) }
    fn server_unload<'s>(a: &'s Server, b: &str) -> Result<()> { Server::unload(a, b) }
    fn server_set_awake<'s>(a: &'s Server, b: bool) -> Result<()> { Server::set_awake(a, b) }
    fn server_score<'s>(a: &'s Server, b: Option<&str>, c: &[u32]) -> Result<Vec<f32>> { Server::score(a, b, c) }
    fn server_check_vocabulary<'s>(a: &'s Server, b: &[u32], c: &str) -> Result<()> { Server::check_vocabulary(a, b, c) }
}
