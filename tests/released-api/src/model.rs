//! `rollbook-model`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use burn::prelude::*;
use rollbook_core::fingerprint;
use rollbook_kernels::{Block, Heads};
use rollbook_model::{
    Adapter, AdapterFiles, Budget, CHAT_FILES, Config, Cpu, Footprint, Kernels, Lora, Matrix, Model, ModelFiles,
    Native, Portable, Precision, PrefixTree, Scored, Shape, Slopes, Tempered, TreeSampler, from_safetensors, to_floats,
    to_safetensors,
};

#[rustfmt::skip]
mod uses {
    use super::*;

    fn read_lora(a: Lora) { let _: usize = a.rank; let _: f64 = a.alpha; }
    fn read_adapter_files(a: AdapterFiles) { let _: Vec<u8> = a.config; let _: Vec<u8> = a.weights; }
    fn read_adapter<B: Backend>(a: Adapter<B>) { let _: Lora = a.lora; let _: Vec<Tensor<B, 2>> = a.parameters; }
    fn lora_shapes<'s>(a: &'s Lora, b: &Config) -> Vec<(String, [usize; 2])> { Lora::shapes(a, b) }
    fn adapter_new<B: Backend>(a: &Config, b: Lora, c: u64, d: &B::Device) -> Adapter<B> { <Adapter<B>>::new(a, b, c, d) }
    fn adapter_from_peft<B: Backend>(a: &AdapterFiles, b: &Config, c: &B::Device) -> Result<Adapter<B>> { <Adapter<B>>::from_peft(a, b, c) }
    fn adapter_to_peft<'s, B: Backend>(a: &'s Adapter<B>, b: &Config, c: &str, d: Option<&str>) -> Result<AdapterFiles> { <Adapter<B>>::to_peft(a, b, c, d) }
    fn read_config(a: Config) { let _: usize = a.vocab_size; let _: usize = a.context_length; }
    fn config_read(a: &Path) -> Result<Config> { Config::read(a) }
    fn read_model_files(a: ModelFiles) { let _: PathBuf = a.folder; let _: Config = a.config; let _: Vec<PathBuf> = a.shards; let _: String = a.revision; }
    fn model_files_in_folder(a: &Path) -> Result<ModelFiles> { ModelFiles::in_folder(a) }
    fn model_files_from_hub(a: &str, b: &str, c: &dyn Fn(&str, u64, u64)) -> Result<ModelFiles> { ModelFiles::from_hub(a, b, c) }
    fn match_slopes(a: Slopes) { match a { Slopes::None { .. } | Slopes::Logprobs { .. } | Slopes::LogprobsAndEntropies { .. } => {} } }
    fn match_precision(a: Precision) { match a { Precision::F32 { .. } | Precision::Bf16 { .. } => {} } }
    fn kernels_bucket<X: Kernels>(a: usize) -> usize { <X as Kernels>::bucket(a) }
    fn kernels_map<X: Kernels, T: Send, U: Send>(a: Vec<T>, b: impl Fn(T) -> U + Sync + Send) -> Vec<U> { <X as Kernels>::map(a, b) }
    fn kernels_load<X: Kernels>(a: [usize; 2], b: &(dyn Fn(usize, &mut [f32]) + Sync), c: Precision, d: &Device<X::Backend>) -> X::Frozen { <X as Kernels>::load(a, b, c, d) }
    fn kernels_freeze<X: Kernels>(a: Matrix<X>, b: Precision) -> X::Frozen { <X as Kernels>::freeze(a, b) }
    fn kernels_transposed<X: Kernels>(a: &X::Frozen) -> X::Frozen { <X as Kernels>::transposed(a) }
    fn kernels_select<X: Kernels>(a: &X::Frozen, b: &[usize]) -> Matrix<X> { <X as Kernels>::select(a, b) }
    fn kernels_operand<X: Kernels>(a: &Matrix<X>, b: Precision) -> X::Operand { <X as Kernels>::operand(a, b) }
    fn kernels_product<X: Kernels>(a: Option<Matrix<X>>, b: &[(&X::Operand, &X::Frozen)]) -> Matrix<X> { <X as Kernels>::product(a, b) }
    fn kernels_outer<X: Kernels>(a: &Matrix<X>, b: &X::Operand) -> Matrix<X> { <X as Kernels>::outer(a, b) }
    fn kernels_normalise<X: Kernels>(a: &Matrix<X>, b: &Matrix<X>, c: f32) -> Matrix<X> { <X as Kernels>::normalise(a, b, c) }
    fn kernels_normalised_operand<X: Kernels>(a: &Matrix<X>, b: &Matrix<X>, c: f32, d: Precision) -> X::Operand { <X as Kernels>::normalised_operand(a, b, c, d) }
    fn kernels_normalise_backward<X: Kernels>(a: Matrix<X>, b: &Matrix<X>, c: &Matrix<X>, d: f32, e: Option<&Matrix<X>>) -> Matrix<X> { <X as Kernels>::normalise_backward(a, b, c, d, e) }
    fn kernels_rotate<X: Kernels>(a: Matrix<X>, b: &Matrix<X>, c: bool) -> Matrix<X> { <X as Kernels>::rotate(a, b, c) }
    fn kernels_swiglu<X: Kernels>(a: &[Matrix<X>; 2], b: Precision) -> X::Operand { <X as Kernels>::swiglu(a, b) }
    fn kernels_swiglu_backward<X: Kernels>(a: &Matrix<X>, b: [Matrix<X>; 2], c: Precision) -> [X::Operand; 2] { <X as Kernels>::swiglu_backward(a, b, c) }
    fn kernels_cache_precision<X: Kernels>(a: Precision) -> Precision { <X as Kernels>::cache_precision(a) }
    fn kernels_write_rows<X: Kernels>(a: Matrix<X>, b: usize, c: Matrix<X>) -> Matrix<X> { <X as Kernels>::write_rows(a, b, c) }
    fn kernels_plan(a: Vec<Block>, b: usize, c: Heads, d: &Device<<Native as Kernels>::Backend>) -> <Native as Kernels>::Plan { <Native as Kernels>::plan(a, b, c, d) }
    fn kernels_attend<X: Kernels>(a: &X::Plan, b: &[Matrix<X>; 3]) -> [Matrix<X>; 2] { <X as Kernels>::attend(a, b) }
    fn kernels_attend_backward<X: Kernels>(a: &X::Plan, b: &Matrix<X>, c: &[Matrix<X>; 3], d: &[Matrix<X>; 2]) -> [Matrix<X>; 3] { <X as Kernels>::attend_backward(a, b, c, d) }
    fn native_instruction_set() -> &'static str { Native::instruction_set() }
    fn read_budget(a: Budget) { let _: usize = a.activations; let _: usize = a.cached_tokens; }
    fn footprint_new<K: Kernels>(a: &Config, b: Precision, c: usize, d: usize) -> Footprint { Footprint::new::<K>(a, b, c, d) }
    fn footprint_least<'s>(a: &'s Footprint) -> usize { Footprint::least(a) }
    fn footprint_training<'s>(a: &'s Footprint, b: Budget) -> usize { Footprint::training(a, b) }
    fn footprint_budget<'s>(a: &'s Footprint, b: usize, c: usize) -> Budget { Footprint::budget(a, b, c) }
    fn model_files_write_merged<'s>(a: &'s ModelFiles, b: Option<&AdapterFiles>, c: &Path) -> Result<()> { ModelFiles::write_merged(a, b, c) }
    fn adapter_files_fingerprint<'s>(a: &'s AdapterFiles) -> String { AdapterFiles::fingerprint(a) }
    fn adapter_files_adopt<'s>(a: &'s AdapterFiles, b: &Config, c: u64, d: &str, e: Option<&str>) -> Result<AdapterFiles> { AdapterFiles::adopt(a, b, c, d, e) }
    fn shape_named(a: &str) -> Result<Shape> { Shape::named(a) }
    fn shape_config<'s>(a: &'s Shape) -> Result<Config> { Shape::config(a) }
    fn shape_write<'s>(a: &'s Shape, b: &Path) -> Result<()> { Shape::write(a, b) }
    fn tree_sampler_new<K: Kernels>(a: &Model<K>, b: &Adapter<K::Backend>) -> TreeSampler<K> { <TreeSampler<K>>::new(a, b) }
    fn read_scored<'a, K: Kernels>(a: Scored<'a, K>) { let _: Vec<f32> = a.logprobs; let _: Vec<f32> = a.entropies; let _: usize = a.computed_tokens; }
    fn model_logprobs<'a, K: Kernels>(a: &'a Model<K>, b: &Adapter<K::Backend>, c: &[Tempered<'a>], d: Slopes) -> Result<Scored<'a, K>> { <Model<K>>::logprobs(a, b, c, d) }
    fn scored_backward<'x, K: Kernels>(a: Scored<'x, K>, b: &[f32], c: &[f32]) -> Result<Vec<Matrix<K>>> { <Scored<'x, K>>::backward(a, b, c) }
    fn call_to_floats<B: Backend, const D: usize>(a: Tensor<B, D>) -> Result<Vec<f32>> { to_floats(a) }
    fn call_from_safetensors<B: Backend>(a: &[u8], b: &[(String, [usize; 2])], c: &B::Device) -> Result<Vec<Tensor<B, 2>>> { from_safetensors(a, b, c) }
    fn call_to_safetensors<B: Backend>(a: impl IntoIterator<Item = (String, Tensor<B, 2>)>) -> Result<Vec<u8>> { to_safetensors(a) }
    fn read_model<K: Kernels>(a: Model<K>) { let _: Config = a.config; let _: Device<K::Backend> = a.device; let _: Budget = a.budget; }
    fn model_read<K: Kernels>(a: &ModelFiles, b: Precision) -> Result<Model<K>> { <Model<K>>::read(a, b) }
    fn prefix_tree_size<'s>(a: &'s PrefixTree) -> usize { PrefixTree::size(a) }
    fn prefix_tree_insert<'s>(a: &'s mut PrefixTree, b: &[u32]) -> Vec<usize> { PrefixTree::insert(a, b) }
    fn model_files_saved_precision<'s>(a: &'s ModelFiles) -> Result<Precision> { ModelFiles::saved_precision(a) }
}
