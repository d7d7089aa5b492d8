//! Measurements of tensors, summed on the host in f64 so that tiny gradients do not underflow.

use burn::tensor::TensorData;

use crate::AnyTensor;

/// The L2 norm. It is zero only if every element is, and finite only if every element is.
pub fn norm(tensor: &AnyTensor) -> f64 {
    let data = tensor.to_data();
    match data.as_slice::<f32>() {
        Ok(values) => root_of_squares(values.iter().map(|&value| f64::from(value))),
        Err(_) => root_of_squares(data.iter::<f64>()),
    }
}

/// The L2 norm of `found - expected` over that of `expected`.
///
/// It is zero for equal tensors, all-zero ones included, and infinite if the shapes differ or a value is not
/// finite. It is never NaN, so it is safe to compare with a tolerance either way round.
pub fn relative_error(found: &AnyTensor, expected: &AnyTensor) -> f64 {
    if found.shape() != expected.shape() {
        return f64::INFINITY;
    }
    let distance = distance(&found.to_data(), &expected.to_data());
    match distance / norm(expected) {
        _ if distance == 0.0 => 0.0,
        error if error.is_nan() => f64::INFINITY,
        error => error,
    }
}

/// A hash of the bits: equal for tensors that are bit-identical, and otherwise not.
pub fn fingerprint(tensor: &AnyTensor) -> u128 {
    xxhash_rust::xxh3::xxh3_128(tensor.to_data().as_bytes())
}

/// All values as f64, in row-major order.
pub fn widen(data: &TensorData) -> Vec<f64> {
    match data.as_slice::<f32>() {
        Ok(values) => values.iter().map(|&value| f64::from(value)).collect(),
        Err(_) => data.iter().collect(),
    }
}

fn distance(a: &TensorData, b: &TensorData) -> f64 {
    match (a.as_slice::<f32>(), b.as_slice::<f32>()) {
        (Ok(a), Ok(b)) => root_of_squares(a.iter().zip(b).map(|(&a, &b)| f64::from(a) - f64::from(b))),
        _ => root_of_squares(a.iter::<f64>().zip(b.iter::<f64>()).map(|(a, b)| a - b)),
    }
}

fn root_of_squares(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, |sum, value| sum + value * value).sqrt()
}
