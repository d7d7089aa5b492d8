//! The GPUs' kernels, in CubeCL's language, so that CUDA and Vulkan run the same ones.
//!
//! They take their sizes as they run, so that a model needs a few dozen compilations and not thousands. They add up in
//! f32 and in a fixed order, and multiply f32 as it is, without TF32.

pub(crate) mod attention;
mod buffer;
pub(crate) mod conv;
pub(crate) mod elements;
mod factor;
mod fusion;
pub(crate) mod linear;
pub(crate) mod norm;
mod product;
pub(crate) mod sums;
mod tiles;

pub(crate) use buffer::Buffer;
pub(crate) use fusion::Under;
