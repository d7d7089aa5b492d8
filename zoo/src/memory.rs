//! Whether a cell fits in memory. One that does not is inconclusive, which is better than being killed.

use gradzoo_conformance::{Adapters, Cell};
use gradzoo_ops::Precision;

const GB: f64 = 1e9;

/// The sizes that decide how much memory a cell takes, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Footprint {
    pub(crate) weights: f64,
    /// Of the weights that train when there are no adapters.
    pub(crate) trainable: f64,
    /// What one micro-batch keeps for its backward pass.
    pub(crate) activations: f64,
}

impl Footprint {
    /// A rough figure for the peak on a device that has this many of the cell's `ranks`.
    pub(crate) fn of(&self, cell: &Cell, ranks: usize) -> f64 {
        let ranks = ranks as f64;
        // Beside the weights as loaded, they are there in half precision and once more in f32.
        let versions = if cell.precision() == Precision::F32 { 1.0 } else { 2.5 };
        // The reference has a gradient. Each rank has one, two moments, and its weights before and after.
        let copies = if cell.adapters() == Adapters::Off { 1.0 + 5.0 * ranks } else { 0.0 };
        versions * self.weights + copies * self.trainable + ranks * self.activations
    }
}

/// Says why `needed` bytes do not fit in `limit`, if they do not.
pub(crate) fn shortage(needed: f64, limit: f64) -> Option<String> {
    (needed > limit)
        .then(|| format!("about {:.1} GB of memory, of {:.1} GB that are free", needed / GB, limit / GB))
}
