//! Whether a cell fits in memory. One that does not is skipped, which is better than being killed.

use burn::tensor::Device;
use gradzoo_ops::{Precision, devices};

use crate::{Adapters, Cell};

const GB: f64 = 1e9;

/// The sizes that decide how much memory a cell takes, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Footprint {
    pub(super) weights: f64,
    /// Of the weights that train when there are no adapters.
    pub(super) trainable: f64,
    /// What one micro-batch keeps for its backward pass.
    pub(super) activations: f64,
}

impl Footprint {
    /// A rough figure for the peak on a device that has this many of the cell's `ranks`.
    pub(super) fn of(&self, cell: &Cell, ranks: usize) -> f64 {
        let ranks = ranks as f64;
        // Beside the weights as loaded, they are there in half precision and once more in f32.
        let versions = if cell.precision == Precision::F32 { 1.0 } else { 2.5 };
        // The reference has a gradient. Each rank has one, two moments, and its weights before and after.
        let copies = if cell.adapters == Adapters::Off { 1.0 + 5.0 * ranks } else { 0.0 };
        versions * self.weights + copies * self.trainable + ranks * self.activations
    }
}

/// Says why `needed` bytes do not fit in `limit`, if they do not.
pub(super) fn shortage(needed: f64, limit: f64) -> Option<String> {
    (needed > limit)
        .then(|| format!("about {:.1} GB of memory, of {:.1} GB that are free", needed / GB, limit / GB))
}

/// The bytes that this process can still take, or all that a GPU has. Where the system does not say, a terabyte.
pub(super) fn available(device: &Device) -> f64 {
    if let Some(bytes) = devices::memory(device) {
        return bytes as f64;
    }
    let read = |path: &str| std::fs::read_to_string(path).ok();
    let machine = read("/proc/meminfo").and_then(|text| {
        let kilobytes = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
        Some(1024.0 * kilobytes.trim().trim_end_matches("kB").trim().parse::<f64>().ok()?)
    });
    let container = read("/sys/fs/cgroup/memory.max").and_then(|text| text.trim().parse().ok());
    [machine, container].into_iter().flatten().fold(1000.0 * GB, f64::min)
}
