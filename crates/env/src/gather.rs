//! Collects the tools from everywhere that a pipeline can declare them, and finds what runs each.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use indexmap::IndexMap;
use rollbook_core::{BlameInput, ToolSpec, refuse};
use serde_json::Value;

use crate::environment::{Inputs, Tool};
use crate::mcp::McpServer;
use crate::openenv::OpenEnv;
use crate::python::PythonTools;
use crate::settings::{EnvironmentSettings, Language, ToolSettings};
use crate::{Toolset, specs};

/// The indices of the first two toolsets. [`Gathered::others`] follow them.
pub(crate) const SQL: usize = 0;
pub(crate) const CODE: usize = 1;

pub(crate) struct Gathered {
    pub specs: Vec<ToolSpec>,
    /// Each of `specs` has one tool.
    pub tools: Vec<Tool>,
    pub others: Vec<OtherToolset>,
    /// What identifies the code of each Python toolset.
    pub python_files: Vec<Value>,
    pub sessionless_servers: Vec<String>,
    /// It is one of `others` too.
    pub openenv: Option<Arc<OpenEnv>>,
}

/// A server, or a user's Python.
pub(crate) struct OtherToolset {
    pub toolset: Box<dyn Toolset>,
    /// Whether its answers can depend on what an episode has done.
    pub has_state: bool,
    /// Whether its calls earn rewards, which a recording does not hold.
    pub gives_rewards: bool,
}

#[derive(Default)]
struct Found {
    tools: IndexMap<String, (ToolSpec, Tool)>,
    others: Vec<OtherToolset>,
}

fn tool(settings: ToolSettings, toolset: Option<usize>) -> Tool {
    Tool { settings, toolset, is_replayed: false }
}

impl Found {
    /// Returns the name of a tool that another toolset has too, if there is one.
    fn add(&mut self, other: OtherToolset, specs: Vec<ToolSpec>, settings: &ToolSettings) -> Option<String> {
        self.others.push(other);
        specs.into_iter().find_map(|spec| {
            let own = tool(settings.clone(), Some(CODE + self.others.len()));
            let (earlier, tool) = self.tools.insert(spec.name.clone(), (spec, own))?;
            tool.toolset.map(|_| earlier.name)
        })
    }
}

/// The tools of the file of specs, then of the servers, then of Python files, then of the pipeline file.
pub(crate) fn gather(settings: &EnvironmentSettings, inputs: &Inputs<'_>) -> Result<Gathered> {
    let mut found = Found::default();
    if let Some(path) = &settings.specs {
        let listed = specs::read_specs((inputs.read)(path, &[])?)?.into_iter();
        found.tools.extend(listed.map(|spec| (spec.name.clone(), (spec, tool(ToolSettings::default(), None)))));
    }
    let mut sessionless_servers = Vec::new();
    for (name, server) in &settings.mcp {
        let (toolset, specs) = McpServer::new(name, server, inputs.folder.to_owned())?;
        sessionless_servers.extend(toolset.lacks_sessions.then(|| name.clone()));
        let other = OtherToolset { toolset: Box::new(toolset), has_state: server.stateful, gives_rewards: false };
        if let Some(twice) = found.add(other, specs, &ToolSettings::default()) {
            refuse!("two MCP servers have the tool `{twice}`; choose with environment.mcp.{name}.tools");
        }
    }

    let mut openenv = None;
    if settings.openenv.is_set() {
        let (toolset, specs) =
            OpenEnv::new(&settings.openenv, inputs.folder, inputs.seed).blame("environment.openenv")?;
        let toolset = openenv.insert(Arc::new(toolset)).clone();
        let other = OtherToolset { toolset: Box::new(toolset), has_state: true, gives_rewards: true };
        if let Some(twice) = found.add(other, specs, &ToolSettings::default()) {
            refuse!("the OpenEnv server and an MCP server both have the tool `{twice}`");
        }
    }

    let mut python_files = Vec::new();
    // The names of classes whose tools are their methods.
    let mut labels = HashSet::new();
    for (name, declared) in &settings.tools {
        let place = format!("environment.tools.{name}");
        if let Some(rate) =
            [declared.busy_rate, declared.error_rate].into_iter().find(|rate| !(0.0..=1.0).contains(rate))
        {
            refuse!("{place}: a rate of faults is {rate}, and must be from 0 to 1");
        }
        let Some(reference) = &declared.python else { continue };
        let (toolset, specs) = PythonTools::new(name, reference, &settings.python, inputs.folder).blame(&place)?;
        if specs.iter().all(|spec| spec.name != *name) {
            if declared.sql.is_some()
                || declared.run.is_some()
                || declared.description.is_some()
                || declared.parameters.is_some()
            {
                refuse!("{place}: its tools are the methods of {reference}; describe one under its own name");
            }
            labels.insert(name);
        }
        python_files.push(toolset.identity.clone());
        let shared = if labels.contains(name) { declared } else { &ToolSettings::default() };
        let other = OtherToolset { has_state: toolset.is_class, gives_rewards: false, toolset: Box::new(toolset) };
        if let Some(twice) = found.add(other, specs, shared) {
            refuse!("{place}: there is another tool `{twice}` already; a class needs naming only once");
        }
    }

    for (name, declared) in settings.tools.iter().filter(|(name, _)| !labels.contains(name)) {
        let place = format!("environment.tools.{name}");
        let known = found.tools.get(name);
        let toolset = match (&declared.sql, declared.run, known.and_then(|(_, tool)| tool.toolset)) {
            (None, None, other) => other,
            (Some(_), None, None) | (None, Some(Language::Sql), None) => Some(SQL),
            (None, Some(_), None) => Some(CODE),
            _ => refuse!(
                "{place}: a tool has `python`, has `sql`, has `run`, or comes from a server, and only one of these"
            ),
        };
        let spec = specs::declare(name, declared, known.map(|(spec, _)| spec)).blame(place)?;
        found.tools.insert(name.clone(), (spec, tool(declared.clone(), toolset)));
    }
    let (specs, tools) = found.tools.into_values().unzip();
    Ok(Gathered { specs, tools, others: found.others, python_files, sessionless_servers, openenv })
}
