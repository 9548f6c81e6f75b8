//! The transformer's arithmetic on a CPU, over plain row-major slices, on every core.
//!
//! In each forward kernel, a row's result is the same to the last bit whatever rows are computed beside it:
//! every sum runs in an order that only the row decides. So a sampler and a trainer on one kind of CPU
//! agree exactly, even in bf16, where any difference would be magnified by the next rounding.
//!
//! Nothing here returns an error. The caller must give slices of the sizes that it states.

mod attention;
mod coded_panels;
mod delta;
mod exponential;
mod gates;
mod grid;
mod limit;
mod outer;
mod packed;
mod product;
mod quantised;
mod rows;
mod simd;
mod tile;
mod transpose;

pub use attention::{Attention, Block, Heads};
pub use exponential::{Softmax, largest, softmax, sum, to_odds};
pub use outer::outer;
pub use packed::{Packed, to_bf16};
pub use product::{add_product, product};
pub use rows::{normalise, normalise_backward, rotate, swiglu, swiglu_backward};
pub use simd::instruction_set;

/// What only rollbook's other crates need. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::attention::AttentionInputs;
    pub use crate::delta::{DeltaHeads, DeltaInputs, DeltaRule, DeltaStates, Stretch};
    pub use crate::gates::{Activation, add_sinks, gate, gate_backward};
    pub use crate::limit::arithmetic_limit;
    pub use crate::quantised::{BLOCK, Code, Quantised};
    pub use crate::rows::{add_rows, gather};
    pub use crate::simd::{memory_bound_rows, multiplies_bf16};
}
