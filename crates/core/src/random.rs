//! Random streams that derive from names, never from a clock or from the order of work.

use std::fmt::Display;

use sha2::{Digest, Sha256};

/// SplitMix64. It is written out here because splits and task order must not move when a
/// dependency changes its generator.
#[derive(Clone, Debug)]
pub struct Rng(u64);

impl Rng {
    /// The stream for one `purpose` under `seed`. Streams of different purposes are independent.
    pub fn new(seed: u64, purpose: impl Display) -> Self {
        Self::named(&format!("{seed}/{purpose}"))
    }

    /// The stream of a name that includes the seed.
    pub fn named(name: &str) -> Self {
        Self(Sha256::digest(name)[..8].iter().fold(0, |state, &byte| state << 8 | u64::from(byte)))
    }

    /// The next 64 random bits.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }

    /// A uniform draw from `[0, 1)`.
    pub fn uniform(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// A uniform draw from `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.bits()) * bound as u128) >> 64) as usize
    }

    /// Puts `items` in a uniformly random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }

    /// An endless walk over `0..count` that visits each index once per epoch, in a new order each
    /// time. It is empty if `count` is 0.
    pub fn epochs(seed: u64, purpose: &str, count: usize) -> impl Iterator<Item = usize> {
        (0..).take_while(move |_| count > 0).flat_map(move |epoch: usize| {
            let mut order: Vec<usize> = (0..count).collect();
            Rng::new(seed, format_args!("{purpose}/{epoch}")).shuffle(&mut order);
            order
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_published_splitmix_sequence() {
        let mut rng = Rng(1234567);
        assert_eq!([rng.bits(), rng.bits()], [6457827717110365317, 3203168211198807973]);
    }

    #[test]
    fn each_epoch_visits_every_index_in_a_new_order() {
        let whole: Vec<_> = Rng::epochs(3, "tasks", 7).take(28).collect();
        for epoch in whole.chunks(7) {
            let mut seen = epoch.to_vec();
            seen.sort_unstable();
            assert_eq!(seen, [0, 1, 2, 3, 4, 5, 6]);
        }
        assert_ne!(whole[..7], whole[7..14]);
        assert_eq!(Rng::epochs(3, "tasks", 0).next(), None);
    }
}
