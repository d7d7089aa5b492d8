//! Proves that every trainable parameter of a Burn module really trains.
//!
//! | For | Use |
//! |---|---|
//! | A test of your own model | [`Gate`] |
//! | Your own loop, or Burn's Learner | [`Monitor`] |
//! | Finished files from any trainer | [`audit`] |
//! | Full control over a cell | a [`Subject`] and a [`Checker`] |
//! | gradzoo's own models | the crate `gradzoo-zoo` |
//!
//! ```
//! use burn::nn::LinearConfig;
//! use gradzoo_conformance::{Gate, Recipe, Verdict};
//!
//! let report = Gate::new(
//!     "cut",
//!     |device| [(); 2].map(|()| LinearConfig::new(3, 3).init(device)),
//!     |data| data.normal([4, 3]),
//!     |[first, second], x| second.forward(first.forward(x.clone()).detach()).square().mean(),
//! )
//! .recipe(Recipe::expecting(["*"]))
//! .run()?;
//!
//! let cell = &report.cells()[0];
//! assert_eq!(cell.params_with(Verdict::NoGradient), ["0.weight", "0.bias"]);
//! assert_eq!(cell.params_with(Verdict::Updated), ["1.weight", "1.bias"]);
//! assert!(report.to_string().contains("the graph is cut after `0`"));
//! # Ok::<(), gradzoo_conformance::TrainError>(())
//! ```

mod cell;
mod gate;
mod monitor;
mod movement;
mod own_step;
mod recipe;
mod request;
mod roles;
mod subject;
mod tensors;
mod tolerances;

pub use cell::Cell;
pub use gate::{Checker, Gate};
pub use gradzoo_audit as audit;
// What a test of one's own model needs from the other crates.
#[doc(no_inline)]
pub use gradzoo_checkpointing::Block;
#[doc(no_inline)]
pub use gradzoo_lora::Lora;
#[doc(no_inline)]
pub use gradzoo_ops::devices;
#[doc(no_inline)]
pub use gradzoo_training::{
    AdamW, Optimizer, Precision, Prodigy, Techniques, TrainError, Transport, ema_decay,
};
pub use gradzoo_verdicts::{
    Adapters, Axes, Cause, CellReport, Checkpointing, DeadSlices, Exemption, Finding, Report, Status, Verdict,
};
pub use monitor::Monitor;
#[cfg(feature = "learner")]
pub use monitor::{Monitored, NotTraining};
pub use own_step::OwnStep;
pub use recipe::Recipe;
pub use request::BatchRequest;
pub use subject::Subject;

/// The longest chain of zero tensors that a parameter may wait behind, plus one.
const PATIENCE: usize = 8;

/// So that the Rust in these pages is compiled.
#[cfg(doctest)]
#[doc = include_str!("../../docs/your-model.md")]
#[doc = include_str!("../../docs/techniques.md")]
struct Manual;
