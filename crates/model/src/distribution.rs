//! What is asked of the output head.

/// Which results a backward pass can start from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequiresGrad {
    /// There will be no backward pass.
    None,
    /// The log-probabilities.
    Logprobs,
    /// Those and the entropies, which takes one more product with the head.
    LogprobsAndEntropies,
}

/// The next-token distribution at a node, and the distinct tokens that were drawn from it.
pub struct Distribution<'a> {
    /// The row of its hidden state.
    pub node: usize,
    /// The temperature, which is above 0.
    pub temperature: f32,
    /// The tokens that top-p and top-k left; `None` if all were left.
    pub kept_ids: Option<&'a [u32]>,
    /// The tokens that were drawn, of which there is at least one.
    pub tokens: Vec<usize>,
}
