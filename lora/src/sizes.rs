//! How much each adapter adds to its weight.

use burn::module::{Module, ModuleVisitor, Param, Reparameterization};
use burn::tensor::Tensor;
use gradzoo_ops::{params, stats, widened};

use crate::adapter::{Adapter, is_factor};
use crate::is_up_matrix;

/// For each adapter, by the name of its up matrix: the L2 norm of what it adds, over that of the weight that it adapts.
pub fn relative_sizes<M: Module>(model: &M) -> Vec<(String, f64)> {
    let mut sizes = Sizes(Vec::new());
    model.visit(&mut sizes);
    let ups = params::layout(model).into_iter().filter(|param| is_factor(param) && is_up_matrix(&param.name));
    ups.map(|param| param.name).zip(sizes.0).collect()
}

/// In field order.
struct Sizes(Vec<f64>);

impl ModuleVisitor for Sizes {
    fn visit_float<const D: usize>(&mut self, weight: &Param<Tensor<D>>) {
        if let Some(adapter) = weight.reparameterization::<Adapter<D>>() {
            let base = widened(weight.base());
            let added = adapter.apply(base.zeros_like());
            self.0.push(stats::norm(&added.into()) / stats::norm(&base.into()));
        }
    }
}
