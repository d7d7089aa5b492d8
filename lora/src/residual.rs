//! Adapters that began as a part of the weight, which was taken out of it for them.
//!
//! Their files lack that change. Both together are a plain adapter of twice the rank on the weight as it was.

use burn::tensor::{DType, Device, Tensor, TensorData};
use gradzoo_ops::{AnyTensor, Rng};

/// The directions that are carried beside the wanted ones, which makes those converge sooner.
const SPARE_DIRECTIONS: usize = 32;
const ROUNDS_BETWEEN_CHECKS: usize = 8;
const MOST_CHECKS: usize = 100;
const TOLERANCE: f64 = 1e-7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Residual {
    /// The weight's largest singular components were taken out.
    Pissa,
    /// Its part in the span of its first columns was, times the adapter's scale.
    Olora,
}

impl Residual {
    /// The factors `[2R, in]` and `[out, 2R]` that do to the whole `weight` `[out, in]` what `down` `[R, in]` and `up`
    /// `[out, R]` do to the rest of it, both at this `scale`. None if the weight has no such part.
    pub(crate) fn convert(
        self,
        weight: AnyTensor,
        down: &AnyTensor,
        up: &AnyTensor,
        scale: f64,
    ) -> Option<[AnyTensor; 2]> {
        let wide =
            |tensor: &AnyTensor| tensor.constant_on(&Device::flex()).cast(DType::F64).into_ranked::<2>();
        let (weight, rank) = (wide(&weight), down.shape()[0]);
        if weight.dims().iter().any(|&side| side < rank) || scale == 0.0 {
            return None;
        }
        let (basis, share) = match self {
            Self::Pissa => (principal_directions(&weight, rank)?, scale.recip()),
            Self::Olora => (orthonormal(weight.clone().narrow(1, 0, rank)), 1.0),
        };
        let taken = basis.clone().transpose().matmul(weight);
        let factors =
            [Tensor::cat(vec![wide(down), taken], 0), Tensor::cat(vec![wide(up), basis * -share], 1)];
        Some(factors.map(|factor| AnyTensor::from(factor).cast(down.dtype()).constant_on(&down.device())))
    }
}

/// The first `rank` left singular vectors of `[out, in]`, as `[out, rank]`, by subspace iteration.
///
/// Burn's own decomposition takes scalar steps through the whole matrix, so it is used only on a small one.
fn principal_directions(weight: &Tensor<2>, rank: usize) -> Option<Tensor<2>> {
    let [rows, columns] = weight.dims();
    let carried = (rank + SPARE_DIRECTIONS).min(rows).min(columns);
    let onward = |basis: Tensor<2>| weight.clone().matmul(weight.clone().transpose().matmul(basis));
    let size = |matrix: Tensor<2>| matrix.square().sum().into_scalar::<f64>().sqrt();
    let mut basis =
        Rng::new(0).normal(&[rows, carried], 1.0, &weight.device()).cast(DType::F64).into_ranked();
    for _ in 0..MOST_CHECKS {
        for _ in 0..ROUNDS_BETWEEN_CHECKS {
            basis = orthonormal(onward(basis));
        }
        let small = basis.clone().transpose().matmul(onward(basis.clone()));
        if !size(small.clone()).is_finite() {
            return None;
        }
        let (rotation, values, _) = burn_linalg::svd::<2, 1>(small, 100);
        let directions = basis.clone().matmul(rotation.narrow(1, 0, rank));
        let stretched = directions.clone() * values.narrow(0, 0, rank).unsqueeze_dim(0);
        if size(onward(directions.clone()) - stretched.clone()) <= TOLERANCE * size(stretched) {
            return Some(directions);
        }
    }
    None
}

/// Gram-Schmidt on the columns of `[out, count]`. One that lies in the span of the earlier ones becomes zero.
fn orthonormal(matrix: Tensor<2>) -> Tensor<2> {
    let [rows, count] = matrix.dims();
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut values: Vec<f64> = matrix.transpose().into_data().iter().collect();
    for index in 0..count {
        let (earlier, rest) = values.split_at_mut(index * rows);
        let column = &mut rest[..rows];
        let length_before = dot(column, column).sqrt();
        for other in earlier.chunks(rows) {
            let share = dot(column, other);
            for (value, other) in column.iter_mut().zip(other) {
                *value -= share * other;
            }
        }
        let length = dot(column, column).sqrt();
        let factor = if length > 1e-12 * length_before { length.recip() } else { 0.0 };
        for value in column {
            *value *= factor;
        }
    }
    Tensor::<2>::from_data(TensorData::new(values, [count, rows]), (&Device::flex(), DType::F64)).transpose()
}
