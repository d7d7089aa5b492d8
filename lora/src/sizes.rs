//! How much each adapter adds to its weight.

use std::collections::HashMap;

use burn::module::Module;
use burn::tensor::DType;
use gradzoo_ops::{AnyTensor, params, stats};

use crate::adapter::is_factor;
use crate::is_up_matrix;

/// For each adapter, by the name of its up matrix: the L2 norm of what it adds, over that of the weight that it adapts.
///
/// It takes the memory of a merge.
pub fn relative_sizes<M: Module>(model: &M) -> Vec<(String, f64)> {
    let ups = params::layout(model).into_iter().filter(|param| is_factor(param) && is_up_matrix(&param.name));
    let ups: HashMap<_, _> = ups.filter_map(|param| Some((param.reparameterizes?, param.name))).collect();
    // Merged into zeros, an adapter is not rounded away.
    let mut norms = HashMap::new();
    let on_zeros = params::map(params::independent_copy(model, AnyTensor::constant), |name, weight| {
        ups.contains_key(name).then(|| {
            norms.insert(name.to_owned(), stats::norm(weight));
            weight.zeros_like().cast(DType::F32).in_place_of(weight)
        })
    });
    let added = params::values(&on_zeros.materialize()).into_iter();
    added
        .filter_map(|(name, added)| Some((ups.get(&name)?.clone(), stats::norm(&added) / norms[&name])))
        .collect()
}
