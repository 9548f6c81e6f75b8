//! Llama, Qwen, Granite and GPT-OSS in burn, with LoRA, computed over a prefix tree of tokens.
//!
//! A [`PrefixTree`] holds each distinct prefix once. [`Model::logprobs`] runs the transformer over
//! one for training, and [`TreeSampler`] grows one, with a KV cache, for sampling. Both are written in
//! [`Kernels`], of which there are a [`Native`] set for CPUs and a [`Portable`] one for any burn backend.
//! `rollbook-gpu` has a third.
//!
//! A model that is not supported, or whose files are damaged, is refused with a [`rollbook_core::BadInput`] that names
//! the file. Tokens outside the vocabulary or the context are errors too, and never reach a kernel.

mod adapter;
mod architecture;
mod attention;
mod base;
mod cache;
mod computed;
mod config;
mod distribution;
mod download;
mod drafts;
mod draw;
mod experts;
mod factors;
mod families;
mod files;
mod granite;
mod head;
mod hub;
mod kernels;
mod layer;
mod linears;
mod memory;
mod merge;
mod nodes;
mod outside;
mod policy;
mod precision;
mod preorder;
mod projections;
mod projector;
mod random;
mod recurrent;
mod rope;
mod routing;
mod sampler;
mod saved_linear;
mod scan;
mod scored;
mod shards;
mod stream;
mod tensors;
mod transformer;
mod tree;
mod weights;

pub use adapter::{Adapter, AdapterFiles, Lora};
pub use base::Model;
pub use config::Config;
pub use distribution::RequiresGrad;
/// The name that [`RequiresGrad`] was released under.
pub use distribution::RequiresGrad as Slopes;
pub use files::{CHAT_FILES, ModelFiles, chat_files};
pub use kernels::{Cpu, Kernels, Matrix, Native, Portable};
pub use memory::{Budget, Footprint};
pub use precision::Precision;
pub use random::Shape;
pub use sampler::TreeSampler;
pub use scored::{Scored, Tempered};
pub use tensors::{from_safetensors, to_floats, to_safetensors};
pub use tree::PrefixTree;

/// What only rollbook's other crates need. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::distribution::Distribution;
    pub use crate::draw::{Draw, Drawn};
    pub use crate::kernels::{Delta, Scores, Shaping, draw_anywhere, plan_unpadded};
    pub use crate::policy::{Policy, Sums};
    pub use crate::preorder::{Key, Preorder};
    pub use crate::routing::RouteCounts;
    pub use crate::tensors::{ReadRow, read_rows};
}
