//! The `[environment]` section of a pipeline file.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use rollbook_core::{Record, sections};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

sections! {
    /// The tools that the agent can call, and the data that they read.
    pub EnvironmentSettings {
        /// SQLite tables, by name.
        fixtures: IndexMap<String, FixtureSettings> = IndexMap::new(),
        /// In place of fixtures: each task's SQLite file, as a Jinja template over its columns. The file is never changed.
        database: Option<String> = None,
        /// SQLite statements that run once, after the fixtures are loaded.
        setup: Option<String> = None,
        /// Statements that run at the start of each episode, in which `:name` stands for the task's column `name`.
        task_setup: Option<String> = None,
        /// Queries by name, whose rows are stored as the final state. By default, each table that a tool can change.
        final_state: IndexMap<String, String> = IndexMap::new(),
        /// A file of tool definitions, as OpenAI, Anthropic, Bedrock or MCP write them.
        specs: Option<PathBuf> = None,
        /// Tools, by name.
        tools: IndexMap<String, ToolSettings> = IndexMap::new(),
        /// MCP servers, by name.
        mcp: IndexMap<String, McpSettings> = IndexMap::new(),
        /// An OpenEnv environment.
        openenv: OpenEnvSettings = OpenEnvSettings::default(),
        /// Whether to check arguments against their schemas. By default true, except for SOP-Bench.
        validate: Option<bool> = None,
        /// Time per call.
        max_call_seconds: f64 = 10.0,
        /// The size of a result, and of the final state.
        max_result_bytes: usize = 1 << 20,
        /// Recorded responses.
        replay: ReplaySettings = ReplaySettings::default(),
        /// How Python tools run.
        python: PythonSettings = PythonSettings::default(),
        /// Where code runs.
        sandbox: SandboxSettings = SandboxSettings::default(),
        /// A simulated user.
        user: UserSettings = UserSettings::default(),
    }

    /// One tool. With none of `python`, `sql` and `run`, it is replayed, or it adds to the tool of that name from a class, a server or `specs`.
    pub ToolSettings {
        /// What the model is told that the tool does.
        description: Option<String> = None,
        /// The JSON Schema of its arguments. Calls that do not fit it are not run.
        parameters: Option<Value> = None,
        /// A function or a class in a file, as in `tools.py:calculator`. It supplies the description and the schema.
        #[serde(skip_serializing_if = "Option::is_none")]
        python: Option<String> = None,
        /// SQLite statements, in which `:name` stands for the argument `name`. The last gives the answer.
        sql: Option<String> = None,
        /// Answer with the first row as an object, or with the error "not found", instead of with a list of rows.
        one_row: bool = false,
        /// Run what the agent writes: `sql`, `python` or `arithmetic`.
        run: Option<Language> = None,
        /// With `run = "sql"`, let the agent change its database.
        writes: bool = false,
        /// A call that succeeds completes the episode. After an error the agent can try again.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        ends_episode: bool = false,
        /// The arguments that find a recording. By default `replay.key`.
        key: Option<Vec<String>> = None,
        /// The share of tasks for which the first call of this tool answers "busy, call again".
        busy_rate: f64 = 0.0,
        /// The share of its calls that answer with an error, and do nothing.
        error_rate: f64 = 0.0,
    }

    /// One MCP server, with either `command` or `url`.
    pub McpSettings {
        /// A program and its arguments, which speaks MCP over standard input and output.
        command: Vec<String> = Vec::new(),
        /// The address of one that speaks streamable HTTP.
        url: Option<String> = None,
        /// The variable that holds its bearer token.
        api_key_env: Option<String> = None,
        /// Whether each episode gets its own process, or over HTTP its own session.
        stateful: bool = true,
        /// The tools to offer. By default, all.
        tools: Option<Vec<String>> = None,
    }

    /// An [OpenEnv environment](standards.md#openenv), with either `command` or `url`.
    pub OpenEnvSettings {
        /// A program and its arguments, which listens on the loopback port `$PORT`.
        command: Vec<String> = Vec::new(),
        /// The address of one that is running.
        url: Option<String> = None,
        /// The variable that holds its bearer token.
        api_key_env: Option<String> = None,
        /// In place of a file of tasks: make this many, by resetting it with the seeds from 0.
        seeds: Option<usize> = None,
        /// The arguments of each reset. A task's columns `seed` and `reset` add to them.
        reset: Record = Record::new(),
        /// The field of an action that takes the policy's whole reply. By default, actions are tool calls.
        reply: Option<String> = None,
        /// The fields of an observation that the policy sees. By default, all but `metadata`.
        observation: Option<Vec<String>> = None,
        /// Tell the policy of an exception in a step. By default it ends the episode, with no reward.
        tell_errors: bool = false,
    }

    /// Recorded responses, which answer in place of a tool.
    pub ReplaySettings {
        /// A file of records with `tool`, `arguments`, `response` or `error`, and perhaps `task_id`.
        path: Option<PathBuf> = None,
        /// A query over the store, or a `.sql` file of one, with the columns of `tool_calls`. `prepare` runs it once.
        query: Option<String> = None,
        /// The arguments that find a recording, for tools with no `key` of their own. By default, all.
        key: Option<Vec<String>> = None,
        /// Append to `path` what a live tool answers on a miss.
        record: bool = false,
        /// Whether what is recorded holds only for its own task.
        record_per_task: bool = false,
    }

    /// How the tools that have `python` run.
    pub PythonSettings {
        /// The program, such as `.venv/bin/python`.
        interpreter: String = "python3".into(),
        /// Calls under way, for each function or class.
        max_concurrency: usize = 4,
        /// The data that one process can allocate.
        max_memory_mb: usize = 8192,
    }

    /// Where the agent's code runs.
    pub SandboxSettings {
        /// What goes before `python3`, in place of bubblewrap, as in `["docker", "run", "--rm", "-i", "--network=none", "python:3"]`.
        command: Vec<String> = Vec::new(),
        /// The address space of one process.
        max_memory_mb: usize = 512,
    }

    /// A user who answers whenever the agent ends a turn without a call: from a script, or played by a model.
    pub UserSettings {
        /// The task's column that lists the user's later messages.
        script: Option<String> = None,
        /// An OpenAI-compatible chat endpoint.
        url: Option<String> = None,
        /// The model there.
        model: String = String::new(),
        /// The variable that holds its key.
        api_key_env: Option<String> = None,
        /// Its instructions, as a Jinja template over the task's columns.
        prompt: String = String::new(),
        /// What it writes to end the conversation.
        stop: String = "###STOP###".into(),
        /// Its temperature.
        temperature: f64 = 0.0,
        /// Tokens per message.
        max_tokens: usize = 512,
        /// Requests under way.
        max_concurrency: usize = 16,
        /// By default, no limit.
        max_requests_per_second: Option<f64> = None,
    }
}

/// One table that tools can query.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FixtureSettings {
    /// A CSV, TSV, JSONL, JSON or Parquet file.
    pub path: PathBuf,
    /// The columns to load, each as `text`, `integer` or `real`. A value that does not fit is an error.
    pub columns: IndexMap<String, ColumnType>,
}

/// A SQLite column type.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    /// Kept as written, leading zeros too.
    Text,
    /// A whole number.
    Integer,
    /// A floating-point number.
    Real,
}

/// What an agent can write for a tool to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Language {
    /// One SQLite statement, on the episode's database.
    Sql,
    /// A program, in the sandbox.
    Python,
    /// One expression, in the sandbox.
    Arithmetic,
}

impl Language {
    /// The argument that holds the text.
    pub(crate) fn argument(self) -> &'static str {
        match self {
            Self::Sql => "query",
            Self::Python => "code",
            Self::Arithmetic => "expression",
        }
    }
}

impl OpenEnvSettings {
    /// Whether the pipeline has an OpenEnv environment.
    pub fn is_set(&self) -> bool {
        serde_json::json!(self) != serde_json::json!(Self::default())
    }
}

impl EnvironmentSettings {
    /// Makes every path relative to `folder`.
    pub fn resolve(&mut self, folder: &Path) {
        let fixtures = self.fixtures.values_mut().map(|fixture| &mut fixture.path);
        fixtures.chain(&mut self.specs).chain(&mut self.replay.path).for_each(|path| *path = folder.join(&path));
    }
}
