//! Draws tokens from logits that are on a device.

use anyhow::Result;
use rollbook_core::DeviceFailed;

use super::{Kernels, Matrix};
use crate::draw::{Draw, Drawn, draw_on_host};

/// `on_device` gives a pair for each draw. The set that top-p or top-k keeps is stored, so for those the logits come back.
pub fn draw_anywhere<K: Kernels>(
    logits: Matrix<K>,
    draws: &[Draw],
    on_device: impl FnOnce(Matrix<K>) -> Matrix<K>,
) -> Vec<Result<Drawn>> {
    let [_, vocabulary] = logits.dims();
    let drawn = match draws.iter().any(|draw| draw.sampling.truncates()) {
        true => K::read(vec![logits]).map(|logits| draw_on_host(&logits[0], vocabulary, draws)),
        false => K::read(vec![on_device(logits)])
            .map(|pairs| pairs[0].chunks(2).take(draws.len()).map(Drawn::from_pair).collect()),
    };
    drawn.unwrap_or_else(|error| draws.iter().map(|_| Err(for_each_request(&error))).collect())
}

/// A copy of the error from reading a device, which fails every request that was waiting for that.
pub(crate) fn for_each_request(error: &anyhow::Error) -> anyhow::Error {
    DeviceFailed(error.downcast_ref().map_or(error.to_string(), |DeviceFailed(cause)| cause.clone())).into()
}
