//! The linear layers of one transformer layer, as they are saved and as an adapter names them.

use crate::architecture::{ExpertFamily, Experts, FeedForward, LayerKind, Mixer};
use crate::config::Config;
use crate::families::Family;

/// Which linear layers an adapter covers. It never covers a router.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Coverage {
    Linears,
    LinearsAndExperts,
}

/// What a linear layer does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Queries,
    Keys,
    Values,
    /// All three of a recurrent layer.
    QueriesKeysAndValues,
    OutputGate,
    Strengths,
    Decays,
    MixerOutput,
    Gate,
    Up,
    GateAndUp,
    Down,
    SharedGate,
    Router,
    ExpertsGateAndUp,
    ExpertsDown,
}

/// A linear layer, or the same one of every expert.
#[derive(Clone, Debug)]
pub(crate) struct LinearShape {
    pub role: Role,
    /// Its name within the layer, in transformers' model.
    pub name: String,
    pub outputs: usize,
    pub inputs: usize,
    pub has_bias: bool,
    /// 1, unless it is the experts'.
    pub matrices: usize,
}

impl LinearShape {
    pub(crate) fn is_of_experts(&self) -> bool {
        matches!(self.role, Role::ExpertsGateAndUp | Role::ExpertsDown)
    }

    pub(crate) fn is_covered_by(&self, coverage: Coverage) -> bool {
        self.role != Role::Router && (coverage == Coverage::LinearsAndExperts || !self.is_of_experts())
    }

    /// The others are tiny, and an error in one of their outputs changes a whole head or expert.
    pub(crate) fn may_be_quantised(&self) -> bool {
        !matches!(self.role, Role::Router | Role::SharedGate | Role::Strengths | Role::Decays)
    }

    /// PEFT wraps the experts once for each of their two parameters, and the first is innermost.
    pub(crate) fn peft_name(&self) -> String {
        match self.role {
            Role::ExpertsGateAndUp => self.name.replace(".gate_up_proj", ".base_layer"),
            Role::ExpertsDown => self.name.replace(".down_proj", ""),
            _ => self.name.clone(),
        }
    }
}

fn linear(role: Role, name: impl Into<String>, [outputs, inputs]: [usize; 2], has_bias: bool) -> LinearShape {
    LinearShape { role, name: name.into(), outputs, inputs, has_bias, matrices: 1 }
}

impl Config {
    /// They are in the order of an adapter's parameters.
    pub(crate) fn linears(&self, layer: LayerKind) -> Vec<LinearShape> {
        let mut linears = self.mixer_linears(layer.mixer);
        linears.extend(match layer.feed_forward {
            FeedForward::Dense { width } if self.family == Family::Granite4 => vec![
                linear(Role::GateAndUp, "shared_mlp.input_linear", [2 * width, self.hidden], false),
                linear(Role::Down, "shared_mlp.output_linear", [self.hidden, width], false),
            ],
            FeedForward::Dense { width } => self.mlp_linears("mlp", width),
            FeedForward::Experts(experts) => self.expert_linears(experts),
        });
        linears
    }

    fn mixer_linears(&self, mixer: Mixer) -> Vec<LinearShape> {
        let hidden = self.hidden;
        if let Mixer::Recurrent(recurrence) = mixer {
            let [queries, keys, values] = recurrence.widths();
            let heads = recurrence.heads.value_heads;
            return vec![
                linear(Role::QueriesKeysAndValues, "linear_attn.in_proj_qkv", [queries + keys + values, hidden], false),
                linear(Role::OutputGate, "linear_attn.in_proj_z", [values, hidden], false),
                linear(Role::Strengths, "linear_attn.in_proj_b", [heads, hidden], false),
                linear(Role::Decays, "linear_attn.in_proj_a", [heads, hidden], false),
                linear(Role::MixerOutput, "linear_attn.out_proj", [hidden, values], false),
            ];
        }
        let extras = self.attention;
        let queries = self.heads * self.head_size;
        let gates = if extras.output_gate { queries } else { 0 };
        let keys = self.kv_heads * self.head_size;
        vec![
            linear(Role::Queries, "self_attn.q_proj", [queries + gates, hidden], extras.qkv_bias),
            linear(Role::Keys, "self_attn.k_proj", [keys, hidden], extras.qkv_bias),
            linear(Role::Values, "self_attn.v_proj", [keys, hidden], extras.qkv_bias),
            linear(Role::MixerOutput, "self_attn.o_proj", [hidden, queries], extras.output_bias),
        ]
    }

    fn mlp_linears(&self, module: &str, width: usize) -> Vec<LinearShape> {
        vec![
            linear(Role::Gate, format!("{module}.gate_proj"), [width, self.hidden], self.mlp_bias),
            linear(Role::Up, format!("{module}.up_proj"), [width, self.hidden], self.mlp_bias),
            linear(Role::Down, format!("{module}.down_proj"), [self.hidden, width], self.mlp_bias),
        ]
    }

    fn expert_linears(&self, experts: Experts) -> Vec<LinearShape> {
        let hidden = self.hidden;
        let has_bias = experts.family == ExpertFamily::GptOss;
        let (module, router) = match experts.family {
            ExpertFamily::Granite => ("block_sparse_moe", "router"),
            ExpertFamily::Qwen => ("mlp", "gate"),
            ExpertFamily::GptOss => ("mlp", "router"),
        };
        let of_each = |role, name: &str, shape| LinearShape {
            matrices: experts.count,
            ..linear(role, format!("{module}.experts.{name}"), shape, has_bias)
        };
        let mut linears = vec![
            linear(Role::Router, format!("{module}.{router}"), [experts.count, hidden], has_bias),
            of_each(Role::ExpertsGateAndUp, "gate_up_proj", [2 * experts.width, hidden]),
            of_each(Role::ExpertsDown, "down_proj", [hidden, experts.width]),
        ];
        if let Some(width) = experts.shared_width {
            linears.extend(self.mlp_linears("mlp.shared_expert", width));
            linears.push(linear(Role::SharedGate, "mlp.shared_expert_gate", [1, hidden], false));
        }
        linears
    }
}
