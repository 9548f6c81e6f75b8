//! One struct per table. `schemas/tables/` says what each column means, and a test holds the two together.

#![allow(missing_docs)]

use rollbook_core::{CallStatus, Phase, Role, Split, StopReason, Task};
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
}

/// What a score is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RewardKind {
    Training,
    Evaluation,
}

rows! {
    TaskRow in "tasks" {
        run_id: String,
        task_id: String,
        split: Split,
        family: Option<String>,
        system: Option<String>,
        prompt: String,
        input: String,
        expected: String,
        content_hash: String,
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
        metadata: Option<String>,
    }

    MessageRow in "messages" {
        run_id: String,
        rollout_id: String,
        message_index: usize,
        turn: Option<usize>,
        role: Role,
        content: String,
        reasoning: Option<String>,
    }

    ToolCallRow in "tool_calls" {
        run_id: String,
        rollout_id: String,
        turn: usize,
        call_index: usize,
        name: Option<String>,
        arguments: String,
        result: Option<String>,
        status: CallStatus,
        seconds: Option<f64>,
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

    RewardRow in "rewards" {
        run_id: String,
        rollout_id: String,
        reward_name: String,
        reward_version: String,
        kind: RewardKind,
        reward: Option<f64>,
        missing_reason: Option<String>,
        components: Option<String>,
    }

    RewardVersionRow in "reward_versions" {
        run_id: String,
        reward_name: String,
        reward_version: String,
        kind: RewardKind,
        ordinal: usize,
        text: String,
        settings: String,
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
        Task { task_id: self.task_id.clone(), system: self.system.clone(), prompt: self.prompt.clone() }
    }
}
