//! Measurements of tensors, in which tiny gradients do not underflow.
//!
//! A tensor on a GPU is reduced there, unless it is so small that reading it costs no more than reading the result.

#[cfg(feature = "gpu")]
mod digest;

use burn::tensor::{DType, TensorData};

use crate::cpu::elements::squares;
use crate::host::Host;
use crate::step::Place;
use crate::{AnyTensor, devices, widened};

/// The most elements that are copied from a GPU.
const FEW: usize = 1 << 14;

fn stays_on_device(tensor: &AnyTensor) -> bool {
    !devices::is_cpu(&tensor.device())
        && tensor.dtype() != DType::F64
        && tensor.shape().iter().product::<usize>() > FEW
}

/// The L2 norm. It is zero only if every element is, and finite only if every element is.
pub fn norm(tensor: &AnyTensor) -> f64 {
    match Host::of(tensor).map(Host::into_floats) {
        Some(values) => squares(&values, &values, false).sqrt(),
        None if stays_on_device(tensor)
            && let Some(norm) = joint_norm([tensor]) =>
        {
            norm
        }
        None => root_of_squares(tensor.to_data().iter()),
    }
}

/// The L2 norm of some `tensors` on one GPU together, with one read.
///
/// There is none on the CPU, in f64, across devices, or on a GPU that the features of this crate do not cover.
#[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
pub fn joint_norm<'a>(tensors: impl IntoIterator<Item = &'a AnyTensor>) -> Option<f64> {
    #[cfg(feature = "gpu")]
    if let Some(all) = tensors.into_iter().map(crate::gpu::Buffer::of).collect::<Option<Vec<_>>>() {
        let first = all.first()?;
        return all.iter().all(|own| own.is_beside(first)).then(|| crate::gpu::sums::of_squares(&all).sqrt());
    }
    None
}

/// The L2 norm of `found - expected` over that of `expected`.
///
/// It is zero for equal tensors, all-zero ones included, and infinite if the shapes differ or a value is not
/// finite. It is never NaN, so it is safe to compare with a tolerance either way round.
pub fn relative_error(found: &AnyTensor, expected: &AnyTensor) -> f64 {
    if found.shape() != expected.shape() {
        return f64::INFINITY;
    }
    let distance = match Host::of(found).zip(Host::of(expected)) {
        Some((found, expected)) => squares(&found.floats(), &expected.floats(), true).sqrt(),
        None if stays_on_device(found) && expected.dtype() != DType::F64 => {
            let flat = |tensor: AnyTensor| widened(tensor.without_autodiff().flatten());
            norm(&(flat(found.clone()) - flat(expected.constant_on(&found.device()))).into())
        }
        None => root_of_squares(
            found.to_data().iter::<f64>().zip(expected.to_data().iter::<f64>()).map(|(a, b)| a - b),
        ),
    };
    match distance / norm(expected) {
        _ if distance == 0.0 => 0.0,
        error if error.is_nan() => f64::INFINITY,
        error => error,
    }
}

/// A hash of the bits: equal for tensors that are bit-identical, and otherwise not. Those of the CPU and of a GPU
/// cannot be compared.
pub fn fingerprint(tensor: &AnyTensor) -> u128 {
    #[cfg(feature = "gpu")]
    if let Some(digest) = stays_on_device(tensor).then(|| digest::of(tensor)).flatten() {
        return xxhash_rust::xxh3::xxh3_128(&digest);
    }
    match Host::of(tensor).as_ref().and_then(Host::bytes) {
        Some(bytes) => xxhash_rust::xxh3::xxh3_128(bytes),
        None => xxhash_rust::xxh3::xxh3_128(tensor.to_data().as_bytes()),
    }
}

/// All values as f64, in row-major order.
pub fn widen(data: &TensorData) -> Vec<f64> {
    match data.as_slice::<f32>() {
        Ok(values) => values.iter().map(|&value| f64::from(value)).collect(),
        Err(_) => data.iter().collect(),
    }
}

fn root_of_squares(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, |sum, value| sum + value * value).sqrt()
}
