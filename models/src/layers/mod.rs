//! The layers that the models are made of, with PyTorch's parameter names and layouts.

mod attention;
mod basic;
mod frames;
mod init;
mod norm;
mod projection;
mod temporal;

pub(crate) use attention::{Attention, FeedForward, SelfAttention};
pub(crate) use basic::{Conv, Dense, Embedding};
pub(crate) use frames::{enlarge, fold, pixels, regroup, repeat_rows, take_rows, tokens, unfold};
pub(crate) use init::Init;
pub(crate) use norm::{GroupNorm, LayerNorm};
pub(crate) use projection::Projection;
pub use temporal::TemporalAttention;
pub(crate) use temporal::position_encoding;
