//! An outside agent: starts it on a task, and answers it through the gateway until its episode is over.

use std::io::{Seek, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use rollbook_chat::Chat;
use rollbook_core::{StopReason, refuse, sections};
use rollbook_remote::{Endpoint, Limits, Process, files_named, without_secrets};
use serde_json::{Value, json};

use crate::Start;
use crate::gateway::{Action, Conversation, Gateway, Letter, Refusal, Report};
use crate::recorder::{Recorder, Stop};

const TIME_TO_LISTEN: Duration = Duration::from_secs(120);
/// How long a reward may follow the word that the episode is over.
const TIME_TO_REWARD: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(10);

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
        /// Where the gateway listens. Port 0 is any that is free.
        listen: String = "127.0.0.1:0".into(),
        /// The gateway's address as the agent sees it, if that is not `listen`.
        gateway_url: Option<String> = None,
        /// The size of one request to the gateway.
        max_request_bytes: usize = 16 << 20,
    }
}

impl AgentSettings {
    /// What identifies the agent; `None` if there is none. Of one behind a URL, nothing is known.
    pub fn identity(&self, folder: &Path) -> Option<Value> {
        (self.url.is_some() || !self.command.is_empty()).then(|| json!(files_named(&self.command, folder)))
    }
}

/// An agent with its gateway.
pub struct Agent {
    settings: AgentSettings,
    folder: PathBuf,
    gateway: Gateway,
    /// Where tasks are posted, unless each has a process.
    endpoint: Option<Arc<Endpoint>>,
    /// A persistent agent's port, and its process once it listens.
    server: Option<(u16, Mutex<Option<Process>>)>,
}

/// The agent at work on one task.
enum Attempt {
    Process(Process),
    /// Gives the status of the answer.
    Post(Option<JoinHandle<Result<u16>>>),
}

impl Agent {
    /// Starts the gateway. `folder` is where commands run.
    pub fn new(settings: &AgentSettings, folder: &Path) -> Result<Self> {
        if settings.command.is_empty() == settings.url.is_none() || settings.persistent && settings.url.is_some() {
            refuse!("set either agent.command, perhaps with agent.persistent, or agent.url");
        } else if !(1 << 10..=1 << 30).contains(&settings.max_request_bytes) {
            refuse!("agent.max_request_bytes must be from 1024 to {}", 1 << 30);
        }
        let gateway = Gateway::start(&settings.listen, settings.max_request_bytes)?;
        if gateway.address.ip().is_unspecified() && settings.gateway_url.is_none() {
            refuse!("the gateway listens on every address, so agent.gateway_url must say which the agent is to use");
        }
        let port = settings
            .persistent
            .then(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr())
            .transpose()?
            .map(|free| free.port());
        // A post is never repeated, since the agent may have begun. The episode's deadline is its time limit.
        let limits =
            Limits { max_seconds: 604_800.0, max_retries: 0, max_concurrency: 4096, max_requests_per_second: None };
        let url = settings.url.clone().or(port.map(|port| format!("http://127.0.0.1:{port}/rollout")));
        let endpoint =
            url.map(|url| Endpoint::new(&url, settings.api_key_env.as_deref(), limits)).transpose()?.map(Arc::new);
        endpoint.iter().try_for_each(|endpoint| endpoint.check())?;
        Ok(Self {
            settings: settings.clone(),
            folder: folder.to_owned(),
            gateway,
            endpoint,
            server: port.map(|port| (port, Mutex::default())),
        })
    }

    /// The gateway, as the agent sees it.
    pub fn gateway_url(&self) -> String {
        let url = self.settings.gateway_url.as_deref().map(|url| url.trim_end_matches('/').to_owned());
        url.unwrap_or_else(|| format!("http://{}", self.gateway.address))
    }

    /// Has a persistent agent listening, as it may have died since the last episodes.
    pub fn wake(&self) -> Result<()> {
        let Some((port, server)) = &self.server else { return Ok(()) };
        let mut server = server.lock().unwrap_or_else(PoisonError::into_inner);
        if server.as_mut().is_some_and(|running| matches!(running.child.try_wait(), Ok(None))) {
            return Ok(());
        }
        *server = None;
        let mut process = Process::start(self.command()?.env("PORT", port.to_string()).stdin(Stdio::null()))?;
        let started = Instant::now();
        while TcpStream::connect((Ipv4Addr::LOCALHOST, *port)).is_err() {
            if process.child.try_wait()?.is_some() || started.elapsed() > TIME_TO_LISTEN {
                bail!("the agent did not listen on $PORT: {}", process.last_words());
            }
            std::thread::sleep(POLL);
        }
        *server = Some(process);
        Ok(())
    }

    /// One that works in the background has no open request whose end would tell.
    fn check_alive(&self) -> Result<()> {
        let Some((_, server)) = &self.server else { return Ok(()) };
        if let Some(process) = &mut *server.lock().unwrap_or_else(PoisonError::into_inner)
            && let Some(status) = process.child.try_wait()?
        {
            bail!("the agent ended with {status}: {}", process.last_words());
        }
        Ok(())
    }

    fn command(&self) -> Result<Command> {
        let mut command = Process::command(&self.settings.command, &self.folder)?;
        let direct =
            format!("127.0.0.1,{}", std::env::var("no_proxy").or(std::env::var("NO_PROXY")).unwrap_or_default());
        command.env("NO_PROXY", &direct).env("no_proxy", direct).stdout(Stdio::null());
        Ok(command)
    }

    pub(crate) fn play(&self, chat: &Chat, start: &Start<'_>, recorder: &mut Recorder<'_>) -> Stop {
        // Each attempt has its own token, so a late call from an earlier one reaches nothing.
        let id = start.id.replace('/', ".");
        let token = uuid::Uuid::new_v4().simple().to_string();
        let letters = self.gateway.open(&id, &token);
        let mut conversation = Conversation::default();
        let mut report = Report::default();
        let ending =
            self.launch(self.assignment(&id, &token, start, recorder), recorder.deadline()).and_then(|mut attempt| {
                let mut reported = None;
                loop {
                    if let Ok(Letter { action, body, answer }) = letters.recv_timeout(POLL) {
                        let turns = recorder.episode.turns.len();
                        let has_failed = conversation.stop.as_ref().is_some_and(|stop| stop.0.is_failure());
                        let answered = match action {
                            Action::Chat if report.ending.is_some() || has_failed => Err(Refusal::ended()),
                            Action::Chat => conversation.complete(&body, chat, recorder),
                            Action::Complete => report.complete(&body, turns).map(|()| json!({"status": "ok"})),
                            Action::Reward => report.update(&body, turns).map(|()| json!({"status": "ok"})),
                        };
                        answer.send(answered).ok();
                    }
                    let is_settled = report.ending.as_ref().is_some_and(|ending| {
                        ending.is_err()
                            || report.rewards.is_some()
                            || reported.get_or_insert_with(Instant::now).elapsed() > TIME_TO_REWARD
                    });
                    if Instant::now() >= recorder.deadline() {
                        return Ok(report.ending.is_some());
                    } else if attempt.has_ended(self.settings.background, is_settled)? {
                        return Ok(true);
                    }
                    self.check_alive()?;
                }
            });
        self.gateway.close(&token);
        recorder.episode.agent_report = report.to_json();
        if recorder.episode.messages.is_empty() {
            recorder.episode.messages = start.task.opening();
        }
        let failed = |cause: String| {
            Stop(StopReason::AgentError, Some(anyhow!(without_secrets(&cause.replace(&token, "[redacted]")))))
        };
        // An agent that gives up on meeting a budget was ended by that budget, or rambling would go unpunished.
        match (conversation.stop, report.ending, ending) {
            (Some(Stop(budget, None)), Some(Err(cause)), _) => Stop(budget, failed(cause).1),
            (Some(stop), ..) => stop,
            (_, Some(Err(cause)), _) => failed(format!("the agent reported a failure: {cause}")),
            (_, None, Err(cause)) => failed(format!("{cause:#}")),
            _ if recorder.episode.turns.is_empty() => {
                failed("the agent never called the model at its base URL".to_owned())
            }
            (.., Ok(false)) => StopReason::TimeLimit.into(),
            _ => StopReason::Completed.into(),
        }
    }

    /// What the agent is told. The fields from `instance` on are those of SageMaker's two shapes.
    fn assignment(&self, id: &str, token: &str, start: &Start<'_>, recorder: &Recorder<'_>) -> Value {
        let task = start.task;
        let gateway = self.gateway_url();
        let sampling = recorder.sampling;
        let tokens = recorder.budgets.tokens_per_turn;
        json!({
            "rollout_id": start.id,
            "task_id": task.task_id,
            "system": task.system,
            "prompt": task.prompt,
            "messages": Value::from_iter(task.opening().iter().map(|message| json!({"role": message.role, "content": message.content}))),
            "input": task.input,
            "base_url": format!("{gateway}/rollouts/{id}/v1"),
            "api_key": token,
            "instance": task.input,
            "metadata": {"jobArn": "rollbook", "rolloutId": id, "job_arn": "rollbook", "trajectory_id": id, "endpoint": gateway},
            "inferenceParams": {"temperature": sampling.temperature, "topP": sampling.top_p, "maxTokens": tokens},
            "inference_params": {"temperature": sampling.temperature, "top_p": sampling.top_p, "max_tokens": tokens},
            "model_name": "default",
            "model_endpoint": gateway,
        })
    }

    fn launch(&self, assignment: Value, deadline: Instant) -> Result<Attempt> {
        if let Some(endpoint) = self.endpoint.clone() {
            let post = move || endpoint.post_for("", &assignment, Some(deadline + POLL * 100), |status, _| Ok(status));
            return Ok(Attempt::Post(Some(std::thread::Builder::new().spawn(post)?)));
        }
        // A file with no name, so that an agent which never reads it blocks nothing.
        let mut input = tempfile::tempfile()?;
        let mut command = self.command()?;
        input.write_all(assignment.to_string().as_bytes()).and_then(|()| input.rewind())?;
        for (name, field) in
            [("OPENAI_BASE_URL", "base_url"), ("OPENAI_API_BASE", "base_url"), ("OPENAI_API_KEY", "api_key")]
        {
            command.env(name, assignment[field].as_str().unwrap_or_default());
        }
        Process::start(command.stdin(input)).map(Attempt::Process)
    }
}

impl Attempt {
    /// `is_settled` says that the agent has reported all that it is going to.
    fn has_ended(&mut self, is_background: bool, is_settled: bool) -> Result<bool> {
        match self {
            Self::Process(process) => {
                let Some(status) = process.child.try_wait()? else { return Ok(false) };
                ensure!(status.success(), "the agent ended with {status}: {}", process.last_words());
                Ok(true)
            }
            Self::Post(post) => match post.take_if(|post| post.is_finished()) {
                Some(answered) => {
                    let status = answered
                        .join()
                        .map_err(|_| anyhow!("the post crashed"))?
                        .map_err(|cause| anyhow!("the agent: {cause:#}"))?;
                    Ok(status != 202 && !is_background)
                }
                None => Ok(post.is_none() && is_settled),
            },
        }
    }
}
