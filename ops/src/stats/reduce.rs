//! Norms that are added up where the tensor is, in f32.

use burn::tensor::Tensor;

use crate::{AnyTensor, widened};

pub(super) fn norm(tensor: &AnyTensor) -> f64 {
    scaled_norm(flat(tensor))
}

pub(super) fn distance(found: &AnyTensor, expected: &AnyTensor) -> f64 {
    scaled_norm(flat(found) - flat(&expected.constant_on(&found.device())))
}

fn flat(tensor: &AnyTensor) -> Tensor<1> {
    widened(tensor.without_autodiff().flatten())
}

/// Divides by the largest element first, so that the squares neither vanish nor overflow.
fn scaled_norm(values: Tensor<1>) -> f64 {
    let scale = values.clone().abs().max_dim(0).clamp(1e-30, 1e30);
    let squares = (values / scale.clone()).square().sum_dim(0);
    let both: Vec<f64> = Tensor::cat(vec![scale, squares], 0).into_data().iter().collect();
    both[0] * both[1].sqrt()
}

#[cfg(test)]
mod tests {
    use burn::tensor::TensorData;
    use rstest::rstest;

    use super::*;
    use crate::devices;

    /// Zeros, but for two elements.
    fn sparse(first: f32, second: f32) -> AnyTensor {
        let mut values = vec![0.0; 20_001];
        (values[7], values[20_000]) = (first, second);
        AnyTensor::from_data(TensorData::new(values, [20_001]), &devices::from_env().unwrap()[0])
    }

    #[rstest]
    fn sizes_whose_squares_leave_f32_are_measured(#[values(1e-36, 1e-25, 1.0, 1e25, 1e37)] unit: f32) {
        let (tensor, other) = (sparse(3.0 * unit, -4.0 * unit), sparse(3.0 * unit, 0.0));
        assert!((norm(&tensor) / f64::from(unit) - 5.0).abs() < 1e-5);
        assert!((distance(&tensor, &other) / f64::from(unit) - 4.0).abs() < 1e-5);
    }

    #[test]
    fn zeros_and_broken_values_show() {
        assert_eq!(norm(&sparse(0.0, -0.0)), 0.0);
        for broken in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(!norm(&sparse(1.0, broken)).is_finite());
            assert!(!norm(&sparse(broken, 0.0)).is_finite());
        }
    }
}
