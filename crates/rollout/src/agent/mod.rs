//! An outside agent: starts it on a task, and answers it through the gateway until its episode is over.

mod briefing;
mod settings;
mod verdict;

use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use rollbook_chat::Chat;
use rollbook_core::{StopReason, refuse};
use rollbook_remote::{Endpoint, Limits, LocalServer, Process, without_secrets};
use serde_json::Value;

use self::briefing::{Access, set_shared_variables};
pub use self::settings::AgentSettings;
pub(crate) use self::settings::OtherModelSettings;
use self::verdict::{Evidence, Exit};
use crate::Start;
use crate::gateway::{Dialogue, Gateway, Letter, OtherModels, Outcome, Refusal, Report, Untrained};
use crate::recorder::{Recorder, Stop};

/// How long a reward may follow the word that the episode is over.
const TIME_TO_REWARD: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(10);
/// A post is never repeated, since the agent may have begun. The episode's deadline is its time limit.
const POSTING: Limits =
    Limits { max_seconds: 604_800.0, max_retries: 0, max_concurrency: 4096, max_requests_per_second: None };

/// An agent with its gateway.
pub struct Agent {
    settings: AgentSettings,
    kind: Kind,
    folder: PathBuf,
    gateway: Gateway,
    /// Where tasks are posted, unless each has a process.
    endpoint: Option<Arc<Endpoint>>,
    /// A persistent agent has this.
    server: Option<LocalServer>,
    untrained: Mutex<Untrained>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// The user's own. It may crash on what the policy wrote.
    Users,
    /// rollbook's worker for verifiers. It reports a failure that may be the policy's doing, and crashes on no other.
    Verifiers,
}

/// The agent at work on one task.
enum Work {
    Process(Process),
    /// Gives the status of the answer.
    Post(Option<JoinHandle<Result<u16>>>),
}

impl Agent {
    /// Starts the gateway. `folder` is where commands run.
    pub fn new(settings: &AgentSettings, folder: &Path) -> Result<Self> {
        Self::of_kind(Kind::Users, settings, folder)
    }

    pub(crate) fn of_kind(kind: Kind, settings: &AgentSettings, folder: &Path) -> Result<Self> {
        if settings.command.is_empty() == settings.url.is_none() || settings.persistent && settings.url.is_some() {
            refuse!("set either agent.command, perhaps with agent.persistent, or agent.url");
        } else if !(1 << 10..=1 << 30).contains(&settings.max_request_bytes) {
            refuse!("agent.max_request_bytes must be from 1024 to {}", 1 << 30);
        } else if let Some(name) = settings.policy_models.iter().find(|name| settings.other_models.contains_key(*name))
        {
            refuse!("`{name}` is in both agent.policy_models and agent.other_models");
        }
        let other_models = OtherModels::new(&settings.other_models)?;
        let gateway = Gateway::start(&settings.listen, settings.max_request_bytes, other_models)?;
        if gateway.address.ip().is_unspecified() && settings.gateway_url.is_none() {
            refuse!("the gateway listens on every address, so agent.gateway_url must say which the agent is to use");
        }
        let server = settings.persistent.then(LocalServer::new).transpose()?;
        let url = settings.url.clone().or(server.as_ref().map(|server| format!("{}/rollout", server.url())));
        let endpoint =
            url.map(|url| Endpoint::new(&url, settings.api_key_env.as_deref(), POSTING)).transpose()?.map(Arc::new);
        endpoint.iter().try_for_each(|endpoint| endpoint.check())?;
        let folder = folder.to_owned();
        Ok(Self { settings: settings.clone(), kind, folder, gateway, endpoint, server, untrained: Mutex::default() })
    }

    fn name(&self) -> &'static str {
        match self.kind {
            Kind::Users => "the agent",
            Kind::Verifiers => "the verifiers environment",
        }
    }

    /// The gateway, as the agent sees it.
    pub fn gateway_url(&self) -> String {
        let url = self.settings.gateway_url.as_deref().map(|url| url.trim_end_matches('/').to_owned());
        url.unwrap_or_else(|| format!("http://{}", self.gateway.address))
    }

    /// Has a persistent agent listening, as it may have died since the last episodes.
    pub fn wake(&self) -> Result<()> {
        self.server.as_ref().map_or(Ok(()), |server| server.wake(self.name(), || self.command()))
    }

    /// Says which turns have been sampled and left out of their episodes, since it was last asked.
    #[doc(hidden)]
    pub fn take_notes(&self) -> Vec<String> {
        let untrained = std::mem::take(&mut *self.untrained.lock().unwrap_or_else(PoisonError::into_inner));
        let mut notes = Vec::from_iter(untrained.of_models.iter().map(|(name, count)| {
            format!(
                "the policy answered {count} calls to the model {name:?}, which are not trained on; see agent.policy_models and agent.other_models"
            )
        }));
        notes.extend((untrained.unreceived > 0).then(|| {
            format!(
                "the agent stopped waiting for {} turns, which are left out; raise its time-out",
                untrained.unreceived
            )
        }));
        notes
    }

    fn command(&self) -> Result<Command> {
        let mut command = Process::command(&self.settings.command, &self.folder)?;
        set_shared_variables(command.stdout(Stdio::null()), &self.gateway_url());
        Ok(command)
    }

    pub(crate) fn play(&self, chat: &Chat, start: &Start<'_>, recorder: &mut Recorder<'_>) -> Stop {
        let access = Access::new(self.gateway_url(), start.id);
        let letters = self.gateway.open(&access.id, &access.key);
        let deadline = recorder.deadline();
        let assignment = access.assignment(start, recorder.sampling, recorder.budgets.tokens_per_turn);
        let mut dialogue = Dialogue::new(chat, &self.settings.policy_models, recorder.blank());
        let mut report = Report::default();
        let work = self.launch(assignment, &access, deadline);
        let ending = work.and_then(|work| self.attend(work, &letters, &mut dialogue, &mut report, deadline));
        self.gateway.close(&access.key);

        for letter in letters.try_iter() {
            if let Letter::Forwarded { digest, failure } = letter {
                dialogue.note_forwarded(digest, failure);
            }
        }

        let Outcome { stop, breach, other_failure, untrained } = dialogue.finish(recorder);
        // A server that dies takes all its episodes with it, whatever each had last said.
        let breach = breach.filter(|_| ending.is_ok() || !self.has_died());
        recorder.episode.agent_report = report.to_json();
        if recorder.episode.messages.is_empty() {
            recorder.episode.messages = start.task.opening();
        }
        let silence = recorder.episode.turns.is_empty().then(|| silence(&untrained));
        self.untrained.lock().unwrap_or_else(PoisonError::into_inner).add(untrained);
        let redacted = |cause: String| without_secrets(&cause.replace(&access.key, "[redacted]"));
        let exit = match (report.ending, ending) {
            (Some(Err(cause)), _) if stop.is_some() => Exit::Failed(redacted(cause)),
            (Some(Err(cause)), _) => Exit::Failed(redacted(format!("{} reported a failure: {cause}", self.name()))),
            (Some(Ok(())), _) => Exit::Finished,
            (None, Ok(exit)) => exit,
            (None, Err(cause)) if self.kind == Kind::Verifiers => Exit::Broken(redacted(format!("{cause:#}"))),
            (None, Err(cause)) => Exit::Failed(redacted(format!("{cause:#}"))),
        };
        let exit = other_failure.map_or(exit, |cause| Exit::Broken(redacted(cause)));
        let failure = if self.kind == Kind::Verifiers { StopReason::EnvironmentError } else { StopReason::AgentError };
        Evidence { exit, stop, breach, silence }.verdict(failure)
    }

    /// Its sockets close a moment before its process ends.
    fn has_died(&self) -> bool {
        self.server.as_ref().is_some_and(|server| {
            std::thread::sleep(POLL * 10);
            server.check_alive(self.name()).is_err()
        })
    }

    /// Answers the agent's requests until its work or its time has ended.
    fn attend(
        &self,
        mut work: Work,
        letters: &Receiver<Letter>,
        dialogue: &mut Dialogue<'_>,
        report: &mut Report,
        deadline: Instant,
    ) -> Result<Exit> {
        let mut reported = None;
        loop {
            match letters.recv_timeout(POLL) {
                Ok(Letter::Call(.., client)) if report.ending.is_some() => _ = client.send(Err(Refusal::ended())),
                Ok(Letter::Call(call, attempt, client)) => dialogue.answer(call, attempt, client),
                Ok(Letter::CountTokens(call, client)) => _ = client.send(dialogue.count_tokens(call)),
                Ok(Letter::Complete(body, client)) => _ = client.send(report.complete(&body, dialogue.turns())),
                Ok(Letter::Reward(body, client)) => _ = client.send(report.update(&body, dialogue.turns())),
                Ok(Letter::Forwarded { digest, failure }) => dialogue.note_forwarded(digest, failure),
                Err(_) => {}
            }
            let is_settled = report.ending.as_ref().is_some_and(|ending| {
                ending.is_err()
                    || report.rewards.is_some()
                    || reported.get_or_insert_with(Instant::now).elapsed() > TIME_TO_REWARD
            });
            if Instant::now() >= deadline {
                return Ok(Exit::OutOfTime);
            } else if work.has_ended(self.name(), self.settings.background, is_settled)? {
                return Ok(Exit::Finished);
            }
            // One that works in the background has no open request whose end would tell.
            self.server.iter().try_for_each(|server| server.check_alive(self.name()))?;
        }
    }

    fn launch(&self, assignment: Value, access: &Access, deadline: Instant) -> Result<Work> {
        if let Some(endpoint) = self.endpoint.clone() {
            let post = move || endpoint.post_for("", &assignment, Some(deadline + POLL * 100), |status, _| Ok(status));
            return Ok(Work::Post(Some(std::thread::Builder::new().spawn(post)?)));
        }
        // A file with no name, so that an agent which never reads it blocks nothing.
        let mut input = tempfile::tempfile()?;
        input.write_all(assignment.to_string().as_bytes())?;
        input.rewind()?;
        let mut command = self.command()?;
        access.set_variables(&mut command);
        Process::start(command.stdin(input)).map(Work::Process)
    }
}

/// Says why the policy had no turn.
fn silence(untrained: &Untrained) -> String {
    if !untrained.of_models.is_empty() {
        let names = Vec::from_iter(untrained.of_models.keys());
        format!("the agent called the models {names:?}; say in agent.policy_models which is the policy")
    } else if untrained.unreceived > 0 {
        "the agent stopped waiting for the model; raise its time-out".to_owned()
    } else {
        "the agent never called the model at its base URL".to_owned()
    }
}

impl Work {
    /// `is_settled` says that the agent has reported all that it is going to.
    fn has_ended(&mut self, name: &str, is_background: bool, is_settled: bool) -> Result<bool> {
        match self {
            Self::Process(process) => {
                let Some(status) = process.child.try_wait()? else { return Ok(false) };
                ensure!(status.success(), "{name} ended with {status}: {}", process.last_words());
                Ok(true)
            }
            Self::Post(post) => match post.take_if(|post| post.is_finished()) {
                Some(answered) => {
                    let answered = answered.join().map_err(|_| anyhow!("the post crashed"))?;
                    let status = answered.map_err(|cause| anyhow!("{name}: {cause:#}"))?;
                    Ok(status != 202 && !is_background)
                }
                None => Ok(post.is_none() && is_settled),
            },
        }
    }
}
