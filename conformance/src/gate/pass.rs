//! The loss and the gradients of some micro-batches.

use std::collections::HashMap;

use gradzoo_ops::{AnyTensor, stats};

/// One parameter's gradient, and where it came from.
pub(super) struct Gradient {
    pub(super) value: AnyTensor,
    /// The micro-batches that gave it something other than zero.
    pub(super) hits: usize,
    /// Whether each rank's batches gave it anything.
    pub(super) ranks: Vec<bool>,
}

#[derive(Default)]
pub(super) struct Pass {
    pub(super) loss: f64,
    pub(super) loss_size: f64,
    pub(super) gradients: HashMap<String, Gradient>,
}

impl Pass {
    pub(super) fn add(&mut self, name: &str, term: AnyTensor, rank: usize, ranks: usize) {
        let hit = usize::from(stats::norm(&term) > 0.0);
        let mut gradient = match self.gradients.remove(name) {
            Some(earlier) => {
                Gradient { value: earlier.value + term, hits: earlier.hits + hit, ranks: earlier.ranks }
            }
            None => Gradient { value: term, hits: hit, ranks: vec![false; ranks] },
        };
        gradient.ranks[rank] = true;
        self.gradients.insert(name.to_owned(), gradient);
    }
}
