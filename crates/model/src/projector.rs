//! The products that read one input, each with its LoRA term, forwards and backwards.
//!
//! A name that starts with `d_` is the gradient of the loss with respect to what follows it.

use crate::kernels::{Kernels, Matrix};
use crate::precision::Precision;
use crate::projections::{Group, Grouped};
use crate::weights::Linear;

/// The LoRA factors of one product. `b` includes the adapter's scale.
pub(crate) struct Factors<K: Kernels> {
    pub a: K::Frozen,
    pub b: K::Frozen,
}

/// The gradients of a product's A, and of its scaled B transposed. Before its first pass there are none.
pub(crate) type FactorGradients<K> = Option<[Matrix<K>; 2]>;

/// `x Aᵀ` of each product that the adapter covers.
pub(crate) type Lows<K> = Vec<Option<Matrix<K>>>;

/// One group of a layer's products.
pub(crate) struct Projector<'a, K: Kernels> {
    pub linears: &'a [Linear<K>],
    pub factors: &'a [Option<Factors<K>>],
    pub precision: Precision,
}

/// What a product adds to the gradient of the input, beside its frozen weight's term.
struct LowTerm<K: Kernels> {
    d_low: K::Operand,
    transposed_a: K::Frozen,
}

impl<K: Kernels> Projector<'_, K> {
    /// `onto + x Wᵀ + bias + (x Aᵀ) Bᵀ` for each product.
    pub(crate) fn forward(&self, x: &K::Operand, onto: Option<&Matrix<K>>) -> (Vec<Matrix<K>>, Lows<K>) {
        let results = K::map(self.linears.iter().zip(self.factors).collect(), |(linear, factors)| {
            let low = factors.as_ref().map(|factors| K::narrow_product(x, &factors.a));
            let rounded_low = low.as_ref().map(|low| K::operand(low, self.precision));
            let mut terms = vec![(x, &linear.weight)];
            terms.extend(rounded_low.as_ref().zip(factors.as_ref().map(|factors| &factors.b)));
            let output = K::product(onto.cloned(), &terms);
            (linear.bias.iter().fold(output, |output, bias| output + bias.clone()), low)
        });
        results.into_iter().unzip()
    }

    /// What [`Self::forward`] gives beside the outputs.
    pub(crate) fn lows(&self, x: &K::Operand) -> Lows<K> {
        self.factors.iter().map(|factors| Some(K::narrow_product(x, &factors.as_ref()?.a))).collect()
    }

    /// From the gradients of the outputs, that of the input, which `x` makes again if the adapter needs it. It adds
    /// the gradients of the factors to `sums`.
    pub(crate) fn backward(
        &self,
        x: impl FnOnce() -> K::Operand,
        d_outputs: &[K::Operand],
        lows: &Lows<K>,
        sums: &mut [FactorGradients<K>],
    ) -> Matrix<K> {
        let x = self.factors.iter().any(Option::is_some).then(x);
        let parts = K::map(sums.iter_mut().enumerate().collect(), |(index, sums)| {
            let covered = self.factors[index].as_ref().zip(lows[index].as_ref()).zip(x.as_ref());
            let low_term = covered.map(|((Factors { a, b }, low), x)| {
                let d_low = K::narrow_product(&d_outputs[index], &K::transposed(b));
                let [d_a, d_b] = sums.take().map_or([None, None], |so_far| so_far.map(Some));
                *sums = Some([K::add_outer(d_a, &d_low, x), K::add_outer(d_b, low, &d_outputs[index])]);
                LowTerm::<K> { d_low: K::operand(&d_low, self.precision), transposed_a: K::transposed(a) }
            });
            (K::transposed(&self.linears[index].weight), low_term)
        });
        let mut terms = Vec::new();
        for (d_output, (transposed_weight, low_term)) in d_outputs.iter().zip(&parts) {
            terms.push((d_output, transposed_weight));
            terms.extend(low_term.as_ref().map(|term| (&term.d_low, &term.transposed_a)));
        }
        K::product(None, &terms)
    }
}

/// All of a layer's products.
pub(crate) struct Projectors<'a, K: Kernels> {
    pub linears: &'a Grouped<Linear<K>>,
    pub factors: &'a Grouped<Option<Factors<K>>>,
    pub precision: Precision,
}

impl<K: Kernels> Projectors<'_, K> {
    pub(crate) fn of(&self, group: Group) -> Projector<'_, K> {
        self.at(group as usize)
    }

    pub(crate) fn at(&self, index: usize) -> Projector<'_, K> {
        Projector { linears: &self.linears[index], factors: &self.factors[index], precision: self.precision }
    }
}
