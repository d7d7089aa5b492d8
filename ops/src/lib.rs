//! Operations with their own backward pass, and the tensor plumbing that gradzoo's crates share.
//!
//! This is the only crate that touches Burn's backend layer. The others work with [`AnyTensor`], a float
//! tensor of any rank, and reach a module's parameters by name through [`params`].

#[cfg(feature = "allocator")]
pub mod allocator;
pub mod ancestry;
mod any_tensor;
mod cpu;
pub mod devices;
pub mod files;
#[cfg(feature = "gpu")]
mod gpu;
mod host;
pub mod nn;
pub mod params;
mod precision;
mod random;
pub mod stats;
mod step;
mod vjp;

pub use any_tensor::AnyTensor;
pub use gradzoo_common::{Pattern, PatternError, printable};
pub use precision::{Precision, cast, widened};
pub use random::{Draws, Rng, reseeded, seeded, watched};
pub use vjp::{Backflow, custom_backward, custom_vjp, supports_custom_vjp};
