//! Attention's forward pass by CubeCL's flash kernel, which keeps the scores in f32 and never writes them out.
//!
//! Burn's own `attention` is no way to it. Without autotuning, or at a width such as 40, it writes out all scores
//! in the type of its inputs.

use burn::backend::fusion::NoOp;
use burn::backend::ir::{BackendIr, InitOperationIr, OperationIr, OperationOutput};
use burn::backend::{Cube, StreamId, TensorMetadata};
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{DType, Device, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::cubecl::ir::{ElemType, FloatKind};
use burn_cubecl::kernel::attention::flash_attention;
use burn_cubecl::kernel::into_contiguous;
use cubek::attention::forward::launch::{BlueprintStrategy, Strategy};
use cubek::attention::forward::routines::blackbox_accelerated::BlackboxAcceleratedStrategy;

use crate::devices::cube;
use crate::{cast, widened};

/// The planes of a cube, each of which takes a tile of queries.
const PLANES: u8 = 4;
/// The longest side that a square tile of a tensor core has.
const TILE: usize = 16;
/// The shared memory that does not grow with the width of a head.
const SCRATCH: usize = 8 << 10;

/// Queries `[B, H, N, W]` on keys and values `[B, H, M, W]`, giving `[B, H, N, W]`.
///
/// There is none for f32, since the kernel multiplies in f16, or if the device cannot run it. With four times as many
/// queries as keys, or a quarter as many, CubeCL chooses a tile that CUDA cannot finish, so there is none either.
pub(super) fn forward([queries, keys, values]: [Tensor<4>; 3]) -> Option<Tensor<4>> {
    let ([batch, heads, length, width], count, dtype) = (queries.dims(), keys.dims()[2], values.dtype());
    let (tall, wide) = (length.next_multiple_of(usize::from(PLANES) * TILE), width.next_multiple_of(TILE));
    let fits =
        [keys.dims(), values.dims()] == [[batch, heads, count, width]; 2] && batch * length * count > 0;
    if !(fits && matches!(dtype, DType::F16 | DType::BF16) && has_room(&values.device(), wide)) {
        return None;
    }
    // The kernel divides by the root of the width that it sees.
    let queries = widened(queries) * (wide as f64 / width as f64).sqrt();
    // It takes a score below -60,000 for masked. This changes no weight, and leaves each query a score of 0 or more.
    let keys = widened(keys.clone()) - widened(keys).mean_dim(2);
    // bf16 has a wider range than f16. The floor is for a head of zeros.
    let size = widened(values.clone()).abs().max_dim(3).max_dim(2).clamp_min(1e-30);
    let values = widened(values) / size.clone();

    let inputs = [padded(queries, [tall, wide]), padded(keys, [count, wide]), padded(values, [count, wide])];
    Some(cast(widened(launch(inputs)?.narrow(2, 0, length).narrow(3, 0, width)) * size, dtype))
}

/// Whether it has tensor cores for f16, and shared memory for heads of this `width`. A launch finds that out too late.
fn has_room(device: &Device, width: usize) -> bool {
    let Some(client) = cube(device).map(|device| device.client()) else {
        return false;
    };
    let (properties, half) = (client.properties(), ElemType::Float(FloatKind::F16));
    let tiles = properties.features.matmul.cmma.iter().filter(|tile| tile.a_type == half && tile.m == tile.n);
    let Some(side) = tiles.map(|tile| tile.m as usize).max() else {
        return false;
    };
    // The sums of each plane in f32, and a tile of the keys and one of the values in f16.
    side * width * (4 * usize::from(PLANES) + 2 + 2) + SCRATCH <= properties.hardware.max_shared_memory_size
}

/// In f16, with zeros up to this many `rows` and `columns`.
fn padded(heads: Tensor<4>, [rows, columns]: [usize; 2]) -> Tensor<4> {
    let ([batch, count, own_rows, own_columns], heads) = (heads.dims(), cast(heads, DType::F16));
    if [own_rows, own_columns] == [rows, columns] {
        return heads;
    }
    Tensor::zeros([batch, count, rows, columns], (&heads.device(), DType::F16))
        .slice_assign([0..batch, 0..count, 0..own_rows, 0..own_columns], heads)
}

/// It takes the tensors out from under fusion, and puts the output back.
fn launch(inputs: [Tensor<4>; 3]) -> Option<Tensor<4>> {
    let [Ok(queries), Ok(keys), Ok(values)] = inputs.map(Tensor::try_into_primitive::<Cube>) else {
        return None;
    };
    let client = queries.client.clone();
    let [queries, keys, values] = [queries, keys, values]
        .map(|input| into_contiguous(client.resolve_tensor_float::<CubeBackend>(input)));
    let tiling = BlackboxAcceleratedStrategy { num_planes: PLANES, seq_q: 1, seq_kv: 1 };
    let strategy = Strategy::BlackboxAccelerated(BlueprintStrategy::Inferred(tiling));
    let output =
        flash_attention(queries, keys, values, None, None, AttentionModuleOptions::default(), strategy)
            .ok()?;
    let (shape, dtype) = (output.shape(), output.dtype);
    let register = || client.register_tensor_handle(CubeBackend::float_tensor_handle(output));
    let creation = OperationIr::Init(InitOperationIr::create(shape, dtype, register));
    let output = client.register(StreamId::current(), creation, NoOp::<CubeBackend>::new()).output();
    Some(Tensor::from_primitive::<Cube>(output))
}
