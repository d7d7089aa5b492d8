//! The optimizer step for any Burn module: accumulation, averaging across ranks, mixed precision, clipping, optimizers and an EMA.
//!
//! [`Techniques`] prepares a model, and a [`Trainer`] steps it. The conformance suite drives these same two.
//!
//! ```
//! use burn::nn::{Linear, LinearConfig};
//! use burn::prelude::*;
//! use gradzoo_ops::Rng;
//! use gradzoo_training::{LossError, Objective, StepConfig, ThreadRank, Trainer};
//!
//! struct Shrink;
//!
//! impl Objective<Linear> for Shrink {
//!     type Batch = Tensor<2>;
//!
//!     fn loss(&self, model: &Linear, batch: &Tensor<2>, _: &mut Rng) -> Result<Tensor<1>, LossError> {
//!         Ok(model.forward(batch.clone()).square().mean())
//!     }
//! }
//!
//! let device = Device::flex().autodiff();
//! let model = LinearConfig::new(4, 2).init(&device);
//! std::thread::scope(|scope| {
//!     for (index, rank) in ThreadRank::group(2).into_iter().enumerate() {
//!         let (model, device) = (&model, &device);
//!         scope.spawn(move || {
//!             let config = StepConfig::new().learning_rate(1e-2).clip_norm(1.0);
//!             let mut trainer = Trainer::distributed(model, device, config, Box::new(rank)).unwrap();
//!             let batch: Tensor<2> = Rng::new(index as u64).normal(&[8, 4], 1.0, device).into_ranked();
//!             let first = trainer.step(&Shrink, &[batch.clone()]).unwrap();
//!             let second = trainer.step(&Shrink, &[batch]).unwrap();
//!             assert!(second.loss() < first.loss());
//!         });
//!     }
//! });
//! ```

mod average;
mod collective;
mod config;
mod error;
mod gradients;
mod objective;
mod optimizer;
mod prodigy;
mod scaling;
mod state;
mod sync;
mod techniques;
pub mod threads;
mod trainer;
mod transport;
mod update;

pub use average::ema_decay;
pub use collective::{Collective, CollectiveError};
pub use config::StepConfig;
pub use error::{LossError, TrainError};
pub use gradients::Gradients;
#[doc(no_inline)]
pub use gradzoo_ops::Precision;
pub use objective::{Objective, StepObserver, evaluate};
pub use optimizer::{AdamW, Optimizer};
pub use prodigy::Prodigy;
pub use state::Snapshot;
pub use techniques::Techniques;

pub use trainer::{Step, Trainer, stored_in};
pub use transport::{Connection, ThreadRank, Transport};
