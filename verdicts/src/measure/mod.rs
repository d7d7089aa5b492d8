//! What all observers of a live run share: which few numbers to take from a step's tensors, and what those show.
//!
//! An observer implements [`Values`] for its tensors, and shows them to [`Steps`] before and after each step.

mod peers;
pub mod roles;
mod sample;
mod steps;
mod values;
mod watch;

pub use steps::{Pass, Steps};
pub use values::{Float, Values};
