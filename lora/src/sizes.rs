//! How much each adapter adds to its weight.

use std::collections::HashMap;

use burn::module::{Module, ModuleVisitor};
use gradzoo_ops::{params, stats};

use crate::adapter::{DOWN, UP, is_factor};
use crate::dora::as_matrix;
use crate::is_up_matrix;
use crate::scale::Scale;

/// For each adapter, by the name of its up matrix: the L2 norm of its product, over that of the weight that it adapts.
pub fn relative_sizes<M: Module>(model: &M) -> Vec<(String, f64)> {
    let (values, mut scales) = (HashMap::<_, _>::from_iter(params::values(model)), Scales(Vec::new()));
    model.visit(&mut scales);
    let ups = params::layout(model).into_iter().filter(|param| is_factor(param) && is_up_matrix(&param.name));
    let mut sizes = Vec::new();
    for (up, scale) in ups.zip(scales.0) {
        let down = format!("{}{DOWN}", up.name.trim_end_matches(UP));
        let product = as_matrix(&values[&up.name]).matmul(as_matrix(&values[&down]));
        let weight = &values[&up.reparameterizes.expect("a factor belongs to a weight")];
        sizes.push((up.name, scale.abs() * stats::norm(&product.into()) / stats::norm(weight)));
    }
    sizes
}

/// Of the adapters, in field order.
struct Scales(Vec<f64>);

impl ModuleVisitor for Scales {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.0.extend(Scale::entered(name, container));
    }
}
