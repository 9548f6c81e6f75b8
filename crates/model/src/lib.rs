//! Llama, Qwen2 and Qwen3 in burn, with LoRA, computed over a prefix tree of tokens.
//!
//! A [`PrefixTree`] holds each distinct prefix once. [`Model::logprobs`] runs the transformer over
//! one for training, and [`TreeSampler`] grows one, with a KV cache, for sampling.

mod adapter;
mod attention;
mod backend;
mod cache;
mod config;
mod cpu;
mod draw;
mod files;
mod head;
mod hub;
mod merge;
mod outside;
mod rope;
mod sampler;
mod tensors;
mod transformer;
mod tree;
mod weights;

pub use adapter::{Adapter, AdapterFiles, Lora};
pub use backend::Kernels;
pub use config::Config;
pub use cpu::Cpu;
pub use files::{CHAT_FILES, ModelFiles};
pub use head::{Scored, Tempered};
pub use sampler::TreeSampler;
pub use tensors::{from_safetensors, to_floats, to_safetensors};
pub use transformer::Model;
pub use tree::PrefixTree;
