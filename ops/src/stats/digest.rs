//! A few kilobytes that stand for the bits of a tensor on a GPU.
//!
//! Burn's tensors cannot be read as integers, so this takes the buffer and relabels it. It is
//! laid out in rows. Each element is scrambled, reversibly and differently for every row, and the columns are added up
//! with wrap-around. So a change to one element always shows, and changes to several cancel once in 2^32.

use burn::backend::ops::IntTensorOps;
use burn::backend::{Cube, TensorMetadata};
use burn::tensor::{DType, Shape, Tensor, TensorData};
use burn_cubecl::CubeBackend as Plain;

use crate::gpu::Under;
use crate::{AnyTensor, Rng, widened};

const COLUMNS: usize = 1024;
/// Odd, so that multiplying by them loses nothing.
const FACTORS: [u32; 2] = [0x7feb_352d, 0x2c1b_3c6d];

/// None if the tensor is on another backend. It must fill a row.
pub(super) fn of(tensor: &AnyTensor) -> Option<Vec<u8>> {
    let flat = widened(tensor.without_autodiff().flatten());
    let (rows, rest) = (flat.dims()[0] / COLUMNS, flat.dims()[0] % COLUMNS);
    let mut bits =
        Cube::take_out(flat.clone().narrow(0, 0, rows * COLUMNS).try_into_primitive::<Cube>().ok()?);
    bits.dtype = DType::U32;

    let mut rng = Rng::new(0);
    let salts = TensorData::new(Vec::from_iter((0..rows).map(|_| rng.next_u64() as u32)), [rows, 1]);
    let salts = Plain::int_from_data(salts, &bits.device());
    let mut bits = Plain::int_add(Plain::int_reshape(bits, Shape::new([rows, COLUMNS])), salts);
    for factor in FACTORS {
        let high = Plain::bitwise_right_shift_scalar(bits.clone(), 15.into());
        bits = Plain::int_mul_scalar(Plain::bitwise_xor(bits, high), factor.into());
    }
    let sums = burn_cubecl::ops::into_data_sync(Plain::int_sum_dim(bits, 0));
    let tail = (rest > 0).then(|| Tensor::into_data(flat.narrow(0, rows * COLUMNS, rest)));
    Some([Some(sums), tail].iter().flatten().flat_map(TensorData::as_bytes).copied().collect())
}
