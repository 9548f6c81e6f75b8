//! One struct per table. `schemas/tables/` says what each column means, and a test holds the two together.

#![allow(missing_docs)]

use rollbook_core::{CallStatus, Missing, Phase, Record, Replay, Role, Score, Split, StopReason, Task};
use serde::{Deserialize, Serialize};

use crate::table::Row;

macro_rules! rows {
    ($($name:ident in $table:literal { $($field:ident: $kind:ty,)* })*) => {
        $(
            #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
            pub struct $name {
                $(pub $field: $kind,)*
            }

            impl Row for $name {
                const TABLE: &str = $table;
            }
        )*

        #[test]
        fn every_struct_has_the_columns_of_its_table() {
            let tables = crate::Table::all().unwrap();
            $(
                let table = tables.iter().find(|table| table.name == $table).unwrap();
                let schema = table.schema();
                let columns: Vec<_> = schema.fields().iter().map(|f| (f.name().as_str(), f.is_nullable())).collect();
                assert_eq!(columns, [$((stringify!($field), stringify!($kind).starts_with("Option")),)*]);
            )*
        }
    };
}

/// Where a rollout came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Sampled,
    Demonstration,
    Imported,
}

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// A check that found nothing. It is shown, and not stored.
    Ok,
    Note,
    Warning,
    /// A warning that pauses training.
    Gate,
}

/// What a score is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RewardKind {
    Training,
    Evaluation,
}

/// What a reward is written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Language {
    Sql,
    Python,
    Model,
    Imported,
}

rows! {
    TaskRow in "tasks" {
        run_id: String,
        task_id: String,
        split: Option<Split>,
        family: Option<String>,
        system: Option<String>,
        prompt: String,
        input: String,
        expected: Option<String>,
        content_hash: String,
    }

    AnswerRow in "answers" {
        run_id: String,
        task_id: String,
        columns: String,
    }

    CorrectionRow in "corrections" {
        run_id: String,
        task_id: String,
        number: usize,
        after_step: usize,
        family: Option<String>,
        system: Option<String>,
        prompt: String,
        input: String,
        expected: Option<String>,
        content_hash: String,
        answer_columns: Option<String>,
        was: String,
    }

    RolloutRow in "rollouts" {
        run_id: String,
        rollout_id: String,
        task_id: String,
        group_id: String,
        source: Source,
        split: Option<Split>,
        phase: Option<Phase>,
        step: Option<usize>,
        policy_version: Option<String>,
        stop_reason: StopReason,
        error: Option<String>,
        final_text: Option<String>,
        turn_count: usize,
        call_count: usize,
        sampled_tokens: Option<usize>,
        context_tokens: Option<usize>,
        temperature: Option<f64>,
        top_p: Option<f64>,
        top_k: Option<usize>,
        seed: Option<String>,
        environment_fingerprint: Option<String>,
        seconds: Option<f64>,
        file: Option<String>,
        line: Option<usize>,
        metadata: Option<String>,
        final_state: Option<String>,
        agent_report: Option<String>,
    }

    MessageRow in "messages" {
        run_id: String,
        rollout_id: String,
        message_index: usize,
        turn: Option<usize>,
        role: Role,
        content: String,
        reasoning: Option<String>,
        metadata: Option<String>,
    }

    ToolCallRow in "tool_calls" {
        run_id: String,
        rollout_id: String,
        turn: usize,
        call_index: usize,
        caller: Role,
        name: Option<String>,
        arguments: String,
        result: Option<String>,
        status: CallStatus,
        seconds: Option<f64>,
        message_index: usize,
        result_index: Option<usize>,
        call_id: Option<String>,
        replay: Option<Replay>,
    }

    TurnRow in "turns" {
        run_id: String,
        rollout_id: String,
        turn: usize,
        parent_turn: Option<usize>,
        policy_version: Option<String>,
        context_ids: Vec<u32>,
        sampled_ids: Vec<u32>,
        logprobs: Vec<f32>,
        kept_ids: Option<Vec<Vec<u32>>>,
    }

    RouteRow in "routes" {
        run_id: String,
        rollout_id: String,
        turn: usize,
        experts: Vec<Vec<u16>>,
    }

    ImportRow in "imports" {
        run_id: String,
        import_number: usize,
        file: String,
        format: String,
        rollout_count: usize,
        bad_count: usize,
        metadata: Option<String>,
    }

    SplitRow in "splits" {
        run_id: String,
        rollout_id: String,
        task_id: String,
        split: Split,
    }

    RewardRow in "rewards" {
        run_id: String,
        rollout_id: String,
        reward_name: String,
        reward_version: String,
        kind: RewardKind,
        reward: Option<f64>,
        missing_reason: Option<Missing>,
        turn_rewards: Option<Vec<f64>>,
        components: Option<String>,
    }

    RewardVersionRow in "reward_versions" {
        run_id: String,
        reward_name: String,
        reward_version: String,
        kind: RewardKind,
        ordinal: usize,
        language: Language,
        text: String,
        settings: String,
    }

    VerdictRow in "verdicts" {
        run_id: String,
        rollout_id: String,
        reward_name: String,
        scorer_version: String,
        input_hash: String,
        reward: Option<f64>,
        missing_reason: Option<Missing>,
        turn_rewards: Option<Vec<f64>>,
        components: Option<String>,
        reason: Option<String>,
    }

    AdvantageRow in "advantages" {
        run_id: String,
        rollout_id: String,
        turn: Option<usize>,
        reward_name: String,
        reward_version: String,
        method: String,
        method_version: String,
        advantage: Option<f64>,
    }

    BatchRow in "batches" {
        run_id: String,
        step: usize,
        rollout_id: String,
        reward_name: Option<String>,
        reward_version: Option<String>,
        method: Option<String>,
        method_version: Option<String>,
        excluded_reason: Option<String>,
        staleness: Option<usize>,
        trainer_logprobs: Option<Vec<f32>>,
        clipped_tokens: Option<usize>,
    }

    PolicyRow in "policies" {
        run_id: String,
        policy_version: String,
        parent_version: Option<String>,
        phase: Phase,
        step: usize,
        base_model: String,
        base_revision: String,
        adapter_path: Option<String>,
        settings: String,
    }

    DrawRow in "draws" {
        run_id: String,
        step: usize,
        group_id: String,
        task_id: String,
        epoch: Option<usize>,
    }

    FindingRow in "findings" {
        run_id: String,
        stage: String,
        number: usize,
        found_at_step: usize,
        rule: String,
        severity: Severity,
        step: usize,
        summary: String,
        evidence: String,
        example_rollouts: String,
        advice: String,
    }

    BehaviourRow in "behaviours" {
        run_id: String,
        number: usize,
        found_at_step: usize,
        rank: usize,
        behaviour: String,
        kind: String,
        field: Option<String>,
        history: String,
        scope: Option<String>,
        rollouts: usize,
        rate: f64,
        steps: Vec<u32>,
        rates: Vec<f64>,
        began_step: usize,
        ended_step: usize,
        rate_before: f64,
        rate_now: f64,
        trend_z: f64,
        mean_reward: Option<f64>,
        reward_push: Option<f64>,
        reward_z: Option<f64>,
        reward_q: Option<f64>,
        evaluation_push: Option<f64>,
        evaluation_z: Option<f64>,
        gap_z: Option<f64>,
        gap_q: Option<f64>,
        overpaid_share: Option<f64>,
        preferred_share: Option<f64>,
        overpaid_coverage: Option<f64>,
        overpaid_fit: Option<f64>,
        overpaid_p: Option<f64>,
        folded_into: Option<usize>,
        example_rollouts: String,
    }

    PromotionRow in "promotions" {
        run_id: String,
        policy_version: String,
        promoted_at: String,
        val_success: Option<f64>,
        test_success: Option<f64>,
    }

    MarkRow in "marks" {
        run_id: String,
        number: usize,
        rollout_id: String,
        is_right: Option<bool>,
        marked_at: String,
    }

    MetricRow in "metrics" {
        run_id: String,
        phase: Phase,
        step: usize,
        name: String,
        value: f64,
        reward_version: Option<String>,
    }
}

impl TaskRow {
    /// What an agent may see of it.
    pub fn task(&self) -> Task {
        let input = from_json_column(Some(&self.input)).unwrap_or_default();
        Task { task_id: self.task_id.clone(), system: self.system.clone(), prompt: self.prompt.clone(), input }
    }
}

impl BatchRow {
    /// Makes a rollout's row in a batch, with nothing decided yet.
    #[doc(hidden)]
    pub fn undecided(run: &str, step: usize, rollout_id: &str) -> Self {
        Self {
            run_id: run.to_owned(),
            step,
            rollout_id: rollout_id.to_owned(),
            reward_name: None,
            reward_version: None,
            method: None,
            method_version: None,
            excluded_reason: None,
            staleness: None,
            trainer_logprobs: None,
            clipped_tokens: None,
        }
    }
}

impl VerdictRow {
    /// The score that it holds.
    pub fn score(&self) -> anyhow::Result<Score> {
        Ok(Score {
            reward: self.reward.ok_or(self.missing_reason.unwrap_or(Missing::Null)),
            turn_rewards: self.turn_rewards.clone(),
            components: from_json_column(self.components.as_deref())?,
        })
    }
}

/// An object as the value of a JSON column, which is null for an empty one.
pub fn to_json_column(fields: Record) -> Option<String> {
    (!fields.is_empty()).then(|| serde_json::Value::from(fields).to_string())
}

/// The reverse of [`to_json_column`].
pub fn from_json_column(text: Option<&str>) -> serde_json::Result<Record> {
    text.map_or(Ok(Record::new()), serde_json::from_str)
}
