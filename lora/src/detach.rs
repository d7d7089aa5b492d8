//! Taking adapters off again.

use std::collections::HashMap;

use burn::module::Module;
use gradzoo_ops::params;

use crate::LoraError;
use crate::adapter::is_factor;

/// Adds each adapter to its weight and drops it. The model computes the same.
///
/// Its weights and running statistics stay frozen.
pub fn merge<M: Module>(model: M) -> Result<M, LoraError> {
    let mut foreign = params::layout(&model).into_iter().filter(|param| !is_factor(param));
    if let Some(weight) = foreign.find_map(|param| param.reparameterizes) {
        return Err(LoraError::Foreign(weight));
    }
    Ok(model.materialize())
}

/// Drops the adapters and leaves each weight bit for bit as it was.
///
/// The weights and running statistics stay frozen.
pub fn remove<M: Module>(model: M) -> Result<M, LoraError> {
    // Merging is the only way that Burn offers to drop a reparameterization, so merge and put the bases back.
    let mut bases: HashMap<_, _> = params::values(&model).into_iter().collect();
    Ok(params::map(merge(model)?, |name, _| bases.remove(name)))
}
