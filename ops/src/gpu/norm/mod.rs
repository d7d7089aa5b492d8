//! Group and layer norm.

mod group;
mod layer;
mod rows;

pub(crate) use group::group_norm;
pub(crate) use layer::layer_norm;
