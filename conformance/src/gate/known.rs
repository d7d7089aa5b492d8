//! The reference's passes, kept for the cells that differ only in their checkpointing.
//!
//! A step gets a kept pass only if it repeats, bit for bit, a step that agreed with that pass: the same weights and
//! data, the same loss and the same gradients. So whatever is found in a step's gradients is found by a new pass.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::pass::Pass;

/// How many elements of gradients are kept for one model: 64 MB of them.
const MOST_ELEMENTS: usize = 1 << 24;

/// What a step starts from, and what it ends in.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct StepKey {
    /// The fingerprint of each tensor, and whether it trains.
    pub(super) weights: Vec<(u128, bool)>,
    pub(super) seed: u64,
    pub(super) number: u64,
    /// Of the first rank, and of each other one.
    pub(super) micro_batches: [usize; 2],
    pub(super) condition: Option<String>,
    /// The bits of each rank's loss and loss scale.
    pub(super) losses: Vec<[u64; 2]>,
    /// Of the first rank's averaged gradients. With the loss, they vouch for what a model holds beside its parameters.
    pub(super) gradients: BTreeMap<String, u128>,
}

/// Those of one model.
#[derive(Clone, Default)]
pub(super) struct KnownPasses {
    passes: HashMap<StepKey, Arc<Pass>>,
    elements: usize,
}

impl KnownPasses {
    pub(super) fn get(&self, key: &StepKey) -> Option<Arc<Pass>> {
        self.passes.get(key).cloned()
    }

    /// It keeps nothing once it is full.
    pub(super) fn keep(&mut self, key: StepKey, pass: Arc<Pass>) {
        let sizes = pass.gradients.values().map(|own| own.value.shape().iter().product::<usize>());
        let elements = self.elements + sizes.sum::<usize>();
        if elements <= MOST_ELEMENTS && self.passes.insert(key, pass).is_none() {
            self.elements = elements;
        }
    }

    /// Keeps only those of steps whose number of ranks is `wanted`.
    pub(super) fn retain(&mut self, wanted: impl Fn(usize) -> bool) {
        for (key, pass) in std::mem::take(self).passes {
            if wanted(key.losses.len()) {
                self.keep(key, pass);
            }
        }
    }

    pub(super) fn extend(&mut self, others: Self) {
        others.passes.into_iter().for_each(|(key, pass)| self.keep(key, pass));
    }
}
