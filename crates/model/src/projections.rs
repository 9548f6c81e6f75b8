//! The products that a layer computes, and which rows of which saved linear layers each is made of.

use std::sync::Arc;

use crate::architecture::{ExpertFamily, FeedForward, LayerKind, Mixer};
use crate::config::Config;
use crate::linears::{LinearShape, Role};

/// The products that read one input.
#[derive(Clone, Copy)]
pub(crate) enum Group {
    /// Attention has its heads and then its output gate, if any. A recurrent layer has queries, keys, values, its output
    /// gate, strengths and decays.
    MixerInput,
    MixerOutput,
    /// The router, and then the shared expert's gate, if there is one.
    Router,
    /// These two are the dense MLP, or the shared expert. Those of each further expert follow.
    GateAndUp,
    Down,
}

impl Group {
    /// The index of the first routed expert's [`Self::GateAndUp`].
    pub(crate) const FIRST_EXPERT: usize = Self::Down as usize + 1;
}

/// Indexed by [`Group`], with a member for each of that group's products.
pub(crate) type Grouped<T> = Vec<Vec<T>>;

/// Some rows of a saved linear layer.
#[derive(Clone)]
pub(crate) struct Projection {
    /// Its index in [`Config::linears`].
    pub linear: usize,
    pub rows: Arc<[usize]>,
}

/// Projections whose outputs stand side by side.
#[derive(Clone)]
pub(crate) struct Product {
    pub projections: Vec<Projection>,
    pub inputs: usize,
    /// Which of the linear layer's matrices it is.
    pub expert: usize,
}

impl Product {
    pub(crate) fn outputs(&self) -> usize {
        self.projections.iter().map(|projection| projection.rows.len()).sum()
    }

    /// The place among the projections of the one that makes `output`, and its row in the saved layer.
    pub(crate) fn locate(&self, mut output: usize) -> (usize, usize) {
        let mut place = 0;
        while output >= self.projections[place].rows.len() {
            output -= self.projections[place].rows.len();
            place += 1;
        }
        (place, self.projections[place].rows[output])
    }
}

/// Makes products of one layer's linear layers.
struct Maker(Vec<LinearShape>);

impl Maker {
    fn index(&self, role: Role) -> Option<usize> {
        self.0.iter().position(|linear| linear.role == role)
    }

    /// Gives `None` if the layer has no such linear layer.
    fn part(&self, role: Role, rows: impl IntoIterator<Item = usize>) -> Option<Product> {
        let linear = self.index(role)?;
        let projections = vec![Projection { linear, rows: rows.into_iter().collect() }];
        Some(Product { projections, inputs: self.0[linear].inputs, expert: 0 })
    }

    fn whole(&self, role: Role) -> Option<Product> {
        self.part(role, 0..self.0[self.index(role)?].outputs)
    }
}

fn group<const N: usize>(products: [Option<Product>; N], is_joined: bool) -> Vec<Product> {
    let products = products.into_iter().flatten();
    if !is_joined {
        return products.collect();
    }
    Vec::from_iter(products.reduce(|mut joined, next| {
        joined.projections.extend(next.projections);
        joined
    }))
}

impl Config {
    /// With `is_joined`, attention's heads are one product, and so are the gate and the up of a dense MLP. An expert's always are.
    pub(crate) fn products(&self, layer: LayerKind, is_joined: bool) -> Grouped<Product> {
        let maker = Maker(self.linears(layer));
        let gate_and_up = match layer.feed_forward {
            FeedForward::Dense { width } => {
                let gate = maker.whole(Role::Gate).or_else(|| maker.part(Role::GateAndUp, 0..width));
                let up = maker.whole(Role::Up).or_else(|| maker.part(Role::GateAndUp, width..2 * width));
                group([gate, up], is_joined)
            }
            FeedForward::Experts(_) => group([maker.whole(Role::Gate), maker.whole(Role::Up)], true),
        };
        let mut groups = vec![
            self.mixer_inputs(&maker, layer.mixer, is_joined),
            Vec::from_iter(maker.whole(Role::MixerOutput)),
            group([maker.whole(Role::Router), maker.whole(Role::SharedGate)], false),
            gate_and_up,
            Vec::from_iter(maker.whole(Role::Down)),
        ];
        if let FeedForward::Experts(experts) = layer.feed_forward {
            let rows = 0..2 * experts.width;
            let gate_and_up = match experts.family {
                ExpertFamily::GptOss => {
                    maker.part(Role::ExpertsGateAndUp, rows.clone().step_by(2).chain(rows.skip(1).step_by(2)))
                }
                _ => maker.whole(Role::ExpertsGateAndUp),
            };
            let both = group([gate_and_up, maker.whole(Role::ExpertsDown)], false);
            for expert in 0..experts.count {
                groups.extend(both.iter().map(|product| vec![Product { expert, ..product.clone() }]));
            }
        }
        groups
    }

    fn mixer_inputs(&self, maker: &Maker, mixer: Mixer, is_joined: bool) -> Vec<Product> {
        if let Mixer::Recurrent(recurrence) = mixer {
            let [queries, keys, values] = recurrence.widths();
            let parts = [0..queries, queries..queries + keys, queries + keys..queries + keys + values];
            let mut products = group(parts.map(|rows| maker.part(Role::QueriesKeysAndValues, rows)), false);
            products.extend(
                [Role::OutputGate, Role::Strengths, Role::Decays].into_iter().filter_map(|role| maker.whole(role)),
            );
            return products;
        }
        let size = self.head_size;
        let order = self.rope.head_order();
        let heads = |count: usize, stride: usize, within: &[usize]| {
            Vec::from_iter((0..count).flat_map(|head| within.iter().map(move |element| head * stride + element)))
        };
        // Each head's gates follow its queries.
        let stride = if self.attention.output_gate { 2 * size } else { size };
        let queries = maker.part(Role::Queries, heads(self.heads, stride, &order));
        let keys = maker.part(Role::Keys, heads(self.kv_heads, size, &order));
        let mut products = group([queries, keys, maker.whole(Role::Values)], is_joined);
        if self.attention.output_gate {
            products.extend(maker.part(Role::Queries, heads(self.heads, stride, &Vec::from_iter(size..stride))));
        }
        products
    }
}
