//! Times whole optimizer steps of a denoiser with random weights: batch 1, a given context, and AdamW.
//!
//! ```
//! use gradzoo_benches::StepBenchmark;
//!
//! let timing = StepBenchmark::new("sd15").tiny().latent(9).steps(1).run(&burn::tensor::Device::flex())?;
//! assert!(timing.seconds() > 0.0);
//! # Ok::<(), gradzoo_training::TrainError>(())
//! ```

mod options;
mod timing;
mod work;

pub use options::StepBenchmark;
pub use timing::Timing;
