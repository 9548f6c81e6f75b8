//! The experts that a sampler sent tokens to, so that the trainer can send them to the same ones.

use crate::{Completion, Episode};

/// The experts of one token: those of each layer in turn, with zeros for a layer that has none.
pub type Route = Vec<u16>;

/// A turn, with what is known of its routes.
#[derive(Clone, Debug, PartialEq)]
pub struct RoutedCompletion {
    /// The turn.
    pub completion: Completion,
    /// Those of the last tokens that the model read, which end just before the last one that it sampled.
    pub routes: Vec<Route>,
}

impl From<Completion> for RoutedCompletion {
    fn from(completion: Completion) -> Self {
        Self { completion, routes: Vec::new() }
    }
}

/// An episode, with what is known of its routes.
#[derive(Clone, Debug, PartialEq)]
pub struct RoutedEpisode {
    /// The episode.
    pub episode: Episode,
    /// For each turn that has any: its number, and the routes that its parent's do not cover, as in [`RoutedCompletion`].
    pub routes: Vec<(usize, Vec<Route>)>,
}
