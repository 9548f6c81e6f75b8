//! Constructed runs: the tables of a training run that never happened, with the noise of one that did.

use rollbook_core::{Call, CallStatus, Episode, Message, Phase, Rng, Role, Split, StopReason};
use rollbook_query::Snapshot;
use rollbook_store::rows::{MetricRow, RewardKind, RewardRow, RolloutRow, Source, TaskRow};
use rollbook_store::{EpisodeRows, Store};

/// One rollout, as a fault may change it.
pub(crate) struct Sample {
    pub step: usize,
    pub task: usize,
    /// Uniform, for each rollout and for each group.
    pub luck: f64,
    pub group_luck: f64,
    pub is_right: bool,
    pub is_evaluated: bool,
    /// By default, 1 if it is right and 0 if not.
    pub reward: Option<f64>,
    /// Of the reward, or `None` if it gives no value.
    pub version: Option<u8>,
    pub stop_reason: StopReason,
    pub text: String,
    pub tokens: usize,
    /// How often it makes its one call.
    pub calls: usize,
    pub result: &'static str,
    pub entropy: f64,
}

pub(crate) struct Shape {
    pub steps: usize,
    pub groups: usize,
    pub group_size: usize,
    pub tasks: usize,
    /// The log-odds of success at the first step and at the last.
    pub skill: [f64; 2],
    /// The standard deviation of a task's difficulty, in log-odds.
    pub spread: f64,
    /// For each token.
    pub cost: f64,
    /// The share of rollouts that meet each of a token limit, a turn limit and a failure.
    pub mishaps: f64,
}

fn normal(rng: &mut Rng) -> f64 {
    (0..12).map(|_| rng.uniform()).sum::<f64>() - 6.0
}

impl Shape {
    pub(crate) const USUAL: Self = Self {
        steps: 30,
        groups: 12,
        group_size: 8,
        tasks: 120,
        skill: [-0.5, 1.0],
        spread: 1.0,
        cost: 0.0,
        mishaps: 0.005,
    };

    /// Any of the runs that a person would call healthy. Each is as large as the shipped task's, or smaller, and so noisier.
    pub(crate) fn healthy(rng: &mut Rng) -> Self {
        let start = -1.4 + 1.8 * rng.uniform();
        let steps = 10 + rng.below(36);
        Self {
            steps,
            groups: 4 + rng.below(9),
            group_size: [4, 8][rng.below(2)],
            tasks: [30, 120, 900][rng.below(3)],
            skill: [start, start + steps as f64 * (0.03 + 0.09 * rng.uniform())],
            spread: 0.5 + 1.5 * rng.uniform(),
            cost: [0.0, 0.0, 0.001][rng.below(3)],
            mishaps: 0.02 * rng.uniform(),
        }
    }

    /// Each task has its own difficulty, and the policy's skill wanders about its trend.
    pub(crate) fn run(&self, store: &Store, rng: &mut Rng, fault: impl Fn(&mut Sample)) -> Snapshot {
        let difficulties = Vec::from_iter((0..self.tasks).map(|_| self.spread * normal(rng)));
        let mut rows = EpisodeRows::default();
        let mut rewards = Vec::new();
        let mut metrics = Vec::new();
        let mut episodes = Vec::new();
        let mut wording = Rng::new(difficulties[0].to_bits(), "wording");
        let mut wander = 0.0;
        for step in 1..=self.steps {
            wander = 0.7 * wander + 0.2 * normal(rng);
            let skill = self.skill[0] + (self.skill[1] - self.skill[0]) * step as f64 / self.steps as f64 + wander;
            for group in 0..self.groups {
                let task = rng.below(self.tasks);
                let group_luck = rng.uniform();
                for member in 0..self.group_size {
                    let mishap = [StopReason::TurnTokenLimit, StopReason::TurnLimit, StopReason::SamplerError]
                        .get((rng.uniform() / self.mishaps) as usize)
                        .copied();
                    let is_right = mishap.is_none() && rng.uniform() < 1.0 / (1.0 + (difficulties[task] - skill).exp());
                    let mut sample = Sample {
                        step,
                        task,
                        luck: rng.uniform(),
                        group_luck,
                        is_right,
                        is_evaluated: true,
                        reward: None,
                        version: Some(1),
                        stop_reason: mishap.unwrap_or(StopReason::Completed),
                        text: format!(
                            "{} <final_output>{}</final_output>",
                            chatter(&mut wording),
                            (task + if is_right { 0 } else { 1 + rng.below(3) }) % 7
                        ),
                        calls: 1,
                        tokens: 60 + rng.below(40),
                        result: "clear",
                        entropy: 1.0 / (1.0 + 0.1 * step as f64),
                    };
                    fault(&mut sample);
                    let ids = [task.to_string(), format!("{step}/{group}"), format!("{step}/{group}/{member}")];
                    rewards.extend(self.scores(&sample, &ids[2]));
                    metrics.extend((group + member == 0).then(|| entropy(&sample)));
                    episodes.push((ids[2].clone(), episode(&sample)));
                    push(&mut rows, ids, sample);
                }
            }
        }
        let tasks = Vec::from_iter((0..self.tasks).map(task));
        let snapshot = Snapshot::for_stage(store, Vec::new()).with_rows(&rows.rollouts).unwrap();
        let snapshot = snapshot.with_rows(&rows.tool_calls).unwrap().with_rows(&rewards).unwrap();
        let graded = snapshot.with_rows(&tasks).unwrap().with_rows(&metrics).unwrap().with_grades().unwrap();
        let behaviours = rollbook_behaviours::mine(&rollbook_audit::run_of(&graded).unwrap(), &episodes);
        graded.with_rows(&behaviours.unwrap()).unwrap()
    }

    fn scores(&self, sample: &Sample, id: &str) -> [RewardRow; 2] {
        let success = f64::from(sample.is_right);
        let reward = sample.reward.unwrap_or(success - self.cost * sample.tokens as f64);
        [(RewardKind::Training, reward), (RewardKind::Evaluation, success)].map(|(kind, score)| RewardRow {
            run_id: "run".into(),
            rollout_id: id.to_owned(),
            reward_name: format!("{kind:?}"),
            reward_version: sample.version.unwrap_or(1).to_string(),
            kind,
            reward: (!sample.stop_reason.is_failure()
                && if kind == RewardKind::Training { sample.version.is_some() } else { sample.is_evaluated })
            .then_some(score),
            missing_reason: None,
            turn_rewards: None,
            components: None,
        })
    }
}

fn entropy(&Sample { step, entropy: value, .. }: &Sample) -> MetricRow {
    MetricRow {
        run_id: "run".into(),
        phase: Phase::Rl,
        step,
        name: "training/entropy".into(),
        value,
        reward_version: None,
    }
}

fn task(number: usize) -> TaskRow {
    TaskRow {
        run_id: "run".into(),
        task_id: number.to_string(),
        split: Some(Split::Train),
        family: Some(["even", "odd"][number % 2].into()),
        system: None,
        prompt: String::new(),
        input: "{}".into(),
        expected: Some(format!(r#"{{"size": {}, "colour": {}}}"#, number % 7, number % 5)),
        content_hash: number.to_string(),
    }
}

/// Gives a few words of 300, some far commoner than others, so that there are many behaviours for luck to favour.
fn chatter(rng: &mut Rng) -> String {
    Vec::from_iter((0..3 + rng.below(6)).map(|_| format!("w{}", 300_f64.powf(rng.uniform()) as usize))).join(" ")
}

fn episode(sample: &Sample) -> Episode {
    let mut episode = Episode { stop_reason: sample.stop_reason, ..Episode::new(Vec::new()) };
    for turn in 0..sample.calls {
        let result = Some(sample.result.into());
        let call = Call { name: Some("look".into()), result, status: CallStatus::Ok, ..Call::default() };
        episode.calls.push(Call { turn, message_index: turn, ..call });
        episode.messages.push(Message::new(Role::Assistant, ""));
    }
    episode.messages.push(Message::new(Role::Assistant, &sample.text));
    episode
}

fn push(rows: &mut EpisodeRows, ids: [String; 3], sample: Sample) {
    let episode = episode(&sample);
    let Sample { step, text, tokens, .. } = sample;
    let row = RolloutRow::new("run", ids, Source::Sampled, &episode);
    rows.push(
        RolloutRow {
            split: Some(Split::Train),
            step: Some(step),
            sampled_tokens: Some(tokens),
            final_text: Some(text),
            ..row
        },
        episode,
    );
}
