//! Proves that every trainable parameter of a Burn module really trains.
//!
//! A [`Subject`] gives a model, its batches, its loss and a [`Recipe`] that declares what should train. A
//! [`Checker`] runs one [`Cell`] of the matrix on it, through the step of `gradzoo-training`, and gives each
//! parameter a [`Verdict`]. With the feature `zoo`, the module `zoo` does this for gradzoo's own models.
//!
//! ```
//! use burn::nn::{Linear, LinearConfig};
//! use burn::prelude::*;
//! use gradzoo_conformance::{Adapters, BatchRequest, Cell, Checker, Checkpointing, Recipe, Subject, Verdict};
//! use gradzoo_ops::Rng;
//! use gradzoo_training::{LossError, Objective};
//!
//! struct Cut;
//!
//! impl Objective<[Linear; 2]> for Cut {
//!     type Batch = Tensor<2>;
//!
//!     fn loss(&self, [first, second]: &[Linear; 2], x: &Tensor<2>, _: &mut Rng) -> Result<Tensor<1>, LossError> {
//!         Ok(second.forward(first.forward(x.clone()).detach()).square().mean())
//!     }
//! }
//!
//! impl Subject for Cut {
//!     type Model = [Linear; 2];
//!
//!     fn model(&self, device: &Device) -> [Linear; 2] {
//!         [(); 2].map(|()| LinearConfig::new(3, 3).init(device))
//!     }
//!
//!     fn recipe(&self, _: Adapters) -> Result<Recipe, String> {
//!         Ok(Recipe::expecting(["*"]))
//!     }
//!
//!     fn batch(&self, request: &mut BatchRequest) -> Tensor<2> {
//!         request.normal([4, 3])
//!     }
//! }
//!
//! let report = Checker::new().check(&Cut, &Cell::new("cut", Checkpointing::Off, Adapters::Off, 2))?;
//! assert_eq!(report.params_with(Verdict::NoGradient), ["0.weight", "0.bias"]);
//! assert_eq!(report.params_with(Verdict::Updated), ["1.weight", "1.bias"]);
//! # Ok::<(), gradzoo_training::TrainError>(())
//! ```

mod cell;
mod check;
mod recipe;
mod report;
mod subject;
mod verdict;
#[cfg(feature = "zoo")]
pub mod zoo;

pub use cell::{Adapters, Cell, Checkpointing};
pub use check::Checker;
pub use recipe::Recipe;
pub use report::{CellReport, Finding, Report, Status};
pub use subject::{BatchRequest, Subject};
pub use verdict::Verdict;
