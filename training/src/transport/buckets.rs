//! Tensors packed into a few long ones for the way, since every message costs a round trip.

use burn::tensor::Tensor;
use gradzoo_ops::AnyTensor;

/// The size of a bucket, as in PyTorch.
const BYTES: usize = 25 << 20;

/// What becomes of `tensors` when they are packed into buckets, and each of those goes through `carry`.
///
/// A bucket holds one float type, and the same tensors give the same buckets on every rank.
pub(super) fn through<E>(
    tensors: Vec<AnyTensor>,
    carry: impl FnMut(Tensor<1>) -> Result<Tensor<1>, E>,
) -> Result<Vec<AnyTensor>, E> {
    through_buckets_of(BYTES, tensors, carry)
}

fn through_buckets_of<E>(
    bytes: usize,
    tensors: Vec<AnyTensor>,
    mut carry: impl FnMut(Tensor<1>) -> Result<Tensor<1>, E>,
) -> Result<Vec<AnyTensor>, E> {
    let count = |tensor: &AnyTensor| tensor.shape().iter().product::<usize>();
    let mut results = Vec::with_capacity(tensors.len());
    let mut tensors = tensors.into_iter().peekable();
    while let Some(first) = tensors.next() {
        let (dtype, mut filled) = (first.dtype(), count(&first));
        if filled == 0 {
            results.push(first);
            continue;
        }
        let (room, mut packed) = (bytes / dtype.size(), vec![first]);
        while let Some(next) =
            tensors.next_if(|next| next.dtype() == dtype && count(next) > 0 && filled + count(next) <= room)
        {
            filled += count(&next);
            packed.push(next);
        }
        let shapes = Vec::from_iter(packed.iter().map(AnyTensor::shape));
        let flat = join(packed.into_iter().map(AnyTensor::flatten).collect());
        // Only a single tensor can be larger than a bucket. It goes in pieces.
        let piece = |start: usize| flat.clone().narrow(0, start, room.min(filled - start));
        let carried =
            join((0..filled).step_by(room).map(|start| carry(piece(start))).collect::<Result<_, _>>()?);
        let mut start = 0;
        for shape in shapes {
            let length = shape.iter().product();
            results.push(AnyTensor::from(carried.clone().narrow(0, start, length)).reshape(&shape));
            start += length;
        }
    }
    Ok(results)
}

fn join(mut parts: Vec<Tensor<1>>) -> Tensor<1> {
    if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, 0) }
}

#[cfg(test)]
mod tests {
    use burn::tensor::DType;
    use gradzoo_ops::{Rng, devices, stats};

    use super::*;

    #[test]
    fn small_tensors_share_a_bucket_and_a_large_one_is_cut() {
        let (device, mut rng) = (devices::from_env().unwrap().remove(0), Rng::new(0));
        let shapes: [&[usize]; 6] = [&[2, 3], &[4], &[1], &[5, 5], &[3], &[2]];
        let mut tensors = Vec::from_iter(shapes.map(|shape| rng.normal(shape, 1.0, &device)));
        tensors[5] = tensors[5].clone().cast(DType::F16);

        let mut lengths = Vec::new();
        let doubled = through_buckets_of(40, tensors.clone(), |bucket| {
            lengths.push(bucket.dims()[0]);
            Ok::<_, ()>(bucket * 2.0)
        });
        assert_eq!(lengths, [10, 1, 10, 10, 5, 3, 2]);
        let errors = doubled
            .unwrap()
            .into_iter()
            .zip(tensors)
            .map(|(found, own)| stats::relative_error(&found, &(own * 2.0)));
        assert_eq!(Vec::from_iter(errors), [0.0; 6]);
    }
}
