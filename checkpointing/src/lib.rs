//! Block recomputation for any Burn module.
//!
//! A model marks its blocks by wrapping them in [`Block`], which leaves parameter names alone. [`enable`] then
//! switches recomputation on from outside: a block keeps only its inputs, and runs again in the backward pass.
//!
//! ```
//! use burn::nn::{Linear, LinearConfig};
//! use burn::prelude::*;
//! use gradzoo_checkpointing::{Block, enable};
//!
//! #[derive(Module, Debug)]
//! struct Model {
//!     layers: Vec<Block<Linear>>,
//! }
//!
//! let device = Device::flex().autodiff();
//! let layers = (0..3).map(|_| Block::new(LinearConfig::new(4, 4).init(&device))).collect();
//! let model = enable(Model { layers }, &["layers"])?;
//!
//! // The input needs no gradient, and the first layer gets one all the same.
//! let mut x = Tensor::<2>::ones([2, 4], &device);
//! for layer in &model.layers {
//!     x = layer.call(x, |linear, x| linear.forward(x).tanh());
//! }
//! let gradients = x.sum().backward();
//! assert!(model.layers[0].inner().weight.grad(&gradients).is_some());
//! # Ok::<(), gradzoo_checkpointing::CheckpointError>(())
//! ```

mod block;
mod call;
mod first_pass;
mod invocation;
mod provisional;
mod recompute;
mod replay;
mod sightings;
mod snapshot;
mod switch;
mod tensors;
mod witness;

pub use block::Block;
pub use call::{Call, Checkpoint, Output, Recompute};
pub use replay::was_disturbed_since;
pub use switch::{CheckpointError, block_paths, checkpointed_paths, disable, enable, enable_with, observe};
pub use tensors::Tensors;
