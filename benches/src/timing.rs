//! What a benchmark measured.

use std::fmt;

use burn::tensor::Device;
use gradzoo_ops::devices;
use serde::Serialize;

use crate::StepBenchmark;

/// The result of a [`StepBenchmark`]. It displays as one line of JSON.
#[derive(Clone, Debug, Serialize)]
pub struct Timing {
    schema: u32,
    family: String,
    latent: usize,
    lora: String,
    ckpt: String,
    precision: String,
    device: String,
    /// The last step's.
    loss: f64,
    warm_up_s: f64,
    /// The median.
    step_s: f64,
    /// As the trainer stores them.
    weight_bytes: usize,
    /// Where the system says.
    peak_rss_bytes: Option<u64>,
    /// What a GPU's pools hold after the last step.
    device_bytes: Option<u64>,
}

impl Timing {
    pub(crate) fn new(
        benchmark: &StepBenchmark,
        device: &Device,
        warm_up_s: f64,
        weight_bytes: usize,
        mut times: Vec<f64>,
        loss: f64,
    ) -> Self {
        times.sort_by(f64::total_cmp);
        Self {
            schema: 1,
            family: benchmark.family.clone(),
            latent: benchmark.latent,
            lora: benchmark.lora.clone(),
            ckpt: benchmark.checkpointing.clone(),
            precision: benchmark.precision.to_string(),
            device: devices::describe(device),
            loss,
            warm_up_s,
            step_s: times[(times.len() - 1) / 2].midpoint(times[times.len() / 2]),
            weight_bytes,
            peak_rss_bytes: peak_resident_bytes(),
            device_bytes: device.memory_pool_usage().map(|usage| usage.bytes_reserved),
        }
    }

    /// The median time of a step.
    pub fn seconds(&self) -> f64 {
        self.step_s
    }
}

fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(1024 * kilobytes.trim().trim_end_matches("kB").trim().parse::<u64>().ok()?)
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}
