//! The seven projections of a layer: where each is saved, and which are computed as one product.

use std::ops::Range;

use crate::config::Config;

/// Queries, keys, values, attention's output, gate, up and down.
pub(crate) const PROJECTIONS: usize = 7;

/// The projections that read one input.
#[derive(Clone, Copy)]
pub(crate) enum Group {
    Heads,
    Output,
    GateAndUp,
    Down,
}

/// Indexed by [`Group`], with a member for each of that group's products.
pub(crate) type Grouped<T> = [Vec<T>; 4];

/// Some rows of a saved linear layer.
#[derive(Clone)]
pub(crate) struct Projection {
    /// Its index in [`Config::linears`].
    pub linear: usize,
    pub rows: Range<usize>,
}

/// Projections whose outputs stand side by side.
#[derive(Clone)]
pub(crate) struct Product {
    pub projections: Vec<Projection>,
    pub inputs: usize,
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
        (place, self.projections[place].rows.start + output)
    }
}

impl Config {
    pub(crate) fn products(&self, is_joined: bool) -> Grouped<Product> {
        let linears = self.linears();
        let projections = Vec::from_iter(linears.iter().enumerate().flat_map(|(linear, shape)| {
            let each = shape.outputs / shape.projections;
            (0..shape.projections).map(move |part| Projection { linear, rows: part * each..(part + 1) * each })
        }));
        [0..3, 3..4, 4..6, 6..PROJECTIONS].map(|group| {
            let inputs = linears[projections[group.start].linear].inputs;
            let members = projections[group].chunks(if is_joined { PROJECTIONS } else { 1 });
            members.map(|members| Product { projections: members.to_vec(), inputs }).collect()
        })
    }
}
