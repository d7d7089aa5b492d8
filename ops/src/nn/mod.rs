//! The operations that a training step spends its time in.
//!
//! On the CPU, CUDA and Vulkan, in f32 or half precision, each has kernels of its own, forward and backward, which add
//! up in f32 and keep only what the wanted gradients need. Anywhere else it is its twin in [`plain`]. Like Burn's operations, they
//! panic on shapes that do not fit.

mod adamw;
mod attention;
mod bands;
pub mod cases;
mod layers;
mod linear;
mod norm;
pub mod plain;
mod small_adamw;
pub mod trial;

pub use crate::cpu::conv::Locality;
pub use adamw::FusedAdamW;
pub use attention::attention;
pub use bands::attention_in_bands;
pub use layers::{conv2d, conv2d_with, geglu, gelu, transpose};
pub use linear::{linear, matmul};
pub use norm::{group_norm, layer_norm};
pub use plain::{LowRank, sigmoid, silu};
pub use small_adamw::{SmallAdamW, SmallMoments};
