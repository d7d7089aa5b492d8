//! LoRA adapters on any Burn module.
//!
//! An adapter lives on the weight that it adapts, so no model needs a second builder. Any layer that reads
//! `weight.val()` gets `W + (alpha / rank) B A`. A layer that calls [`linear`] or [`conv2d`] instead computes
//! two thin products, and never builds that sum or its gradient.
//!
//! ```
//! use burn::nn::transformer::TransformerEncoderConfig;
//! use burn::prelude::*;
//! use gradzoo_lora::{Lora, merge};
//! use gradzoo_ops::Rng;
//!
//! let model = TransformerEncoderConfig::new(16, 32, 2, 3).init(&Device::flex().autodiff());
//! let (model, matches) = Lora::new(4, 8.0).targets(["query", "value"]).attach(model, &Rng::new(0))?;
//! assert_eq!(matches.count("query"), 3);
//! // Train `layers.0.mha.query.lora_A.weight` and the rest, then:
//! let model = merge(model)?;
//! # Ok::<(), gradzoo_lora::LoraError>(())
//! ```

mod adapter;
mod attach;
mod detach;
mod dora;
mod dropout;
mod error;
mod factors;
mod files;
mod layers;
mod residual;
mod scale;
mod sizes;

pub use adapter::{adapter_names, is_up_matrix};
pub use attach::{Lora, Matches};
pub use detach::{merge, remove};
pub use dropout::with_dropout;
pub use error::LoraError;
pub use files::{Dialect, check_dialect, save};
pub use layers::{conv2d, conv2d_with, linear};
pub use sizes::relative_sizes;
