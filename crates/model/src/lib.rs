//! Llama, Qwen2, Qwen3 and Granite in burn, with LoRA, computed over a prefix tree of tokens.
//!
//! A [`PrefixTree`] holds each distinct prefix once. [`Model::logprobs`] runs the transformer over
//! one for training, and [`TreeSampler`] grows one, with a KV cache, for sampling. Both are written in
//! [`Kernels`], of which there are a [`Native`] set for CPUs and a [`Portable`] one for any burn backend.

mod adapter;
mod cache;
mod config;
mod download;
mod draw;
mod files;
mod granite;
mod head;
mod hub;
mod kernels;
mod layer;
mod memory;
mod merge;
mod outside;
mod random;
mod rope;
mod sampler;
mod scored;
mod tensors;
mod transformer;
mod tree;
mod weights;

pub use adapter::{Adapter, AdapterFiles, Lora};
pub use config::Config;
pub use files::{CHAT_FILES, ModelFiles, chat_files};
pub use head::Slopes;
pub use kernels::{Cpu, Kernels, Matrix, Native, Portable, Precision};
pub use memory::{Budget, Footprint};
pub use random::Shape;
pub use sampler::TreeSampler;
pub use scored::{Scored, Tempered};
pub use tensors::{from_safetensors, to_floats, to_safetensors};
pub use transformer::Model;
pub use tree::PrefixTree;
