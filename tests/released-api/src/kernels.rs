//! `rollbook-kernels`.

use std::ops::Range;

use rollbook_kernels::{
    Attention, Block, Heads, Packed, Softmax, add_product, instruction_set, largest, normalise, normalise_backward,
    outer, product, rotate, softmax, sum, swiglu, swiglu_backward, to_bf16, to_odds,
};

#[rustfmt::skip]
mod uses {
    use super::*;

    fn read_heads(a: Heads) { let _: usize = a.kv; let _: usize = a.group; let _: usize = a.size; }
    fn read_block(a: Block) { let _: Range<usize> = a.queries; let _: Vec<Range<usize>> = a.keys; let _: usize = a.shared; let _: Vec<Vec<bool>> = a.visible; }
    fn attention_new(a: Vec<Block>, b: Heads) -> Attention { Attention::new(a, b) }
    fn attention_forward<'s>(a: &'s Attention, b: [&[f32]; 3]) -> [Vec<f32>; 2] { Attention::forward(a, b) }
    fn attention_backward<'s>(a: &'s Attention, b: [&[f32]; 3], c: [&[f32]; 2], d: &[f32]) -> [Vec<f32>; 3] { Attention::backward(a, b, c, d) }
    fn call_largest(a: &[f32]) -> f32 { largest(a) }
    fn call_sum(a: &[f32]) -> f64 { sum(a) }
    fn call_to_odds(a: &mut [f32], b: f32) -> f32 { to_odds(a, b) }
    fn call_softmax(a: &mut [f32], b: f32) -> Softmax { softmax(a, b) }
    fn read_softmax(a: Softmax) { let _: f32 = a.largest; let _: f32 = a.log_total; let _: f32 = a.entropy; }
    fn call_outer(a: &[f32], b: &[f32], c: [usize; 2], d: bool) -> Vec<f32> { outer(a, b, c, d) }
    fn call_to_bf16(a: &[f32], b: usize) -> Vec<f32> { to_bf16(a, b) }
    fn packed_new(a: [usize; 2], b: bool, c: &(dyn Fn(usize, &mut [f32]) + Sync)) -> Packed { Packed::new(a, b, c) }
    fn packed_select<'s>(a: &'s Packed, b: &[usize]) -> Vec<f32> { Packed::select(a, b) }
    fn packed_transposed<'s>(a: &'s Packed) -> Packed { Packed::transposed(a) }
    fn call_product(a: &[(&[f32], &Packed)]) -> Vec<f32> { product(a) }
    fn call_add_product(a: &mut [f32], b: &[(&[f32], &Packed)]) { add_product(a, b) }
    fn call_normalise(a: &[f32], b: &[f32], c: f32, d: bool) -> Vec<f32> { normalise(a, b, c, d) }
    fn call_normalise_backward(a: &mut [f32], b: &[f32], c: &[f32], d: f32, e: Option<&[f32]>) { normalise_backward(a, b, c, d, e) }
    fn call_rotate(a: &mut [f32], b: usize, c: &[f32], d: usize, e: bool) { rotate(a, b, c, d, e) }
    fn call_swiglu(a: [&[f32]; 2], b: usize, c: bool) -> Vec<f32> { swiglu(a, b, c) }
    fn call_swiglu_backward(a: &[f32], b: [&[f32]; 2], c: usize, d: bool) -> [Vec<f32>; 2] { swiglu_backward(a, b, c, d) }
    fn call_instruction_set() -> &'static str { instruction_set() }
}
