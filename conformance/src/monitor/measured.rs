//! The few numbers that a monitor takes from a tensor. A large one stays on its device.

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_ops::{AnyTensor, params, stats};
use gradzoo_verdicts::facts::Reach;
use gradzoo_verdicts::measure::{Float, Values};

use crate::movement::float_of;
use crate::tensors::{self, FEW, pick};

pub(super) struct Measured(pub(super) AnyTensor);

/// Those of the model's tensors whose names are `wanted`.
pub(super) fn weights<M: Module>(model: &M, wanted: impl Fn(&str) -> bool) -> Vec<(String, Measured)> {
    let values = params::values(model).into_iter().filter(|(name, _)| wanted(name));
    values.map(|(name, value)| (name, Measured(value))).collect()
}

impl Values for Measured {
    fn float(&self) -> Float {
        float_of(self.0.dtype())
    }

    fn fingerprint(&self) -> u128 {
        stats::fingerprint(&self.0)
    }

    fn is_finite(&self) -> bool {
        stats::norm(&self.0).is_finite()
    }

    fn pick(&self, places: &[usize]) -> Vec<f64> {
        pick(&self.0, places)
    }

    fn peaks(&self, stretches: usize) -> Vec<(usize, f64)> {
        let gradient = &self.0;
        let elements: usize = gradient.shape().iter().product();
        let stretch = elements.div_ceil(stretches);
        if elements <= FEW {
            let all = tensors::values(gradient);
            let largest_from = |start: usize| {
                (start..elements.min(start + stretch)).max_by(|&a, &b| all[a].abs().total_cmp(&all[b].abs()))
            };
            (0..elements).step_by(stretch).filter_map(largest_from).map(|at| (at, all[at])).collect()
        } else {
            let (sizes, count) = (gradient.without_autodiff().flatten().abs(), elements.div_ceil(stretch));
            let mut parts = vec![sizes.clone()];
            if count * stretch > elements {
                parts.push(sizes.narrow(0, 0, count * stretch - elements).zeros_like());
            }
            let offsets = Tensor::cat(parts, 0).reshape([count, stretch]).argmax(1).into_data();
            let place = |(index, offset): (usize, i64)| (index * stretch + offset as usize).min(elements - 1);
            let places: Vec<_> = offsets.iter::<i64>().enumerate().map(place).collect();
            places.iter().copied().zip(pick(gradient, &places)).collect()
        }
    }

    /// A monitor cannot draw other weights, with which a faint slice might turn out to be sound. So any value counts.
    fn reach(&self) -> Reach {
        tensors::reach(&self.0, 0.0)
    }
}
