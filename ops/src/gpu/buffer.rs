//! Between Burn's tensors and the GPUs' kernels.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::tensor::FloatTensor;
use burn::backend::{BackendTensor, Cube, DispatchTensorKind, TensorMetadata};
use burn::tensor::{DType, Shape};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::client::Client;
use cubecl::ir::ElemType;
use cubecl::prelude::{BufferArg, CubeCount};

use super::Under;
use crate::AnyTensor;
use crate::step::{Inputs, Place};

/// The values of a tensor on a GPU, in row-major order and without gaps.
#[derive(Clone)]
pub(crate) struct Buffer(CubeTensor);

impl Place for Buffer {
    type Backend = Cube;

    fn find(kind: &DispatchTensorKind) -> Option<&BackendTensor<Cube>> {
        match kind {
            DispatchTensorKind::Cube(tensor) => Some(tensor),
            _ => None,
        }
    }

    fn label(tensor: BackendTensor<Cube>) -> DispatchTensorKind {
        DispatchTensorKind::Cube(tensor)
    }

    fn takes(tensor: &FloatTensor<Cube>) -> bool {
        Self::can_hold(tensor.shape().num_elements())
    }

    fn from_primitive(tensor: FloatTensor<Cube>) -> Self {
        Self(into_contiguous(Cube::take_out(tensor)))
    }

    fn into_primitive(self) -> FloatTensor<Cube> {
        Cube::put_back(self.0)
    }
}

impl Buffer {
    /// The kernels count in 32 bits.
    pub(crate) fn can_hold(elements: usize) -> bool {
        (1..1 << 31).contains(&elements)
    }

    /// A new one on the same device, for a kernel to fill.
    pub(super) fn empty(&self, shape: impl Into<Shape>, dtype: DType) -> Self {
        let (CubeTensor { client, device, .. }, shape) = (&self.0, shape.into());
        let memory = client.empty(shape.num_elements() * dtype.size());
        Self(CubeTensor::new_contiguous(client.clone(), device.clone(), shape, memory, dtype))
    }

    /// A copy with the first two axes swapped.
    pub(super) fn swapped(&self) -> Self {
        let mut view = self.0.clone();
        view.meta.swap(0, 1);
        Self(into_contiguous(view))
    }

    pub(super) fn empty_like(&self) -> Self {
        self.empty(self.0.shape(), self.dtype())
    }

    pub(crate) fn is_beside(&self, other: &Self) -> bool {
        self.0.device == other.0.device
    }

    pub(crate) fn dims(&self) -> &[usize] {
        self.0.meta.shape().as_slice()
    }

    pub(crate) fn dtype(&self) -> DType {
        self.0.dtype
    }

    pub(super) fn count(&self) -> usize {
        self.0.meta.num_elements()
    }

    pub(super) fn client(&self) -> &Client {
        &self.0.client
    }

    pub(super) fn element(&self) -> ElemType {
        dtype_to_storage_type(self.dtype())
    }

    /// A kernel takes the length from the memory, which on CUDA may have padding at its end.
    pub(super) fn arg(&self) -> BufferArg {
        let mut own = self.0.clone();
        let padding = own.handle.size_in_used() - (self.count() * self.dtype().size()) as u64;
        own.handle = own.handle.offset_end(padding);
        own.into_buffer_arg()
    }

    /// How many elements to load at once from stretches of this `length`: 16 bytes of them, or one.
    pub(super) fn vector_size(&self, length: usize) -> usize {
        let widest = self.client().io_optimized_vector_sizes(self.dtype().size()).max().unwrap_or(1);
        if length.is_multiple_of(widest) { widest } else { 1 }
    }
}

impl<const N: usize> Inputs<Buffer, N> {
    /// As [`of`](Self::of), if all are of one type and on one device.
    pub(super) fn of_one_type(tensors: [Option<AnyTensor>; N]) -> Option<(Self, [Option<Buffer>; N])> {
        Self::of(tensors).filter(|(_, buffers)| {
            let mut all = buffers.iter().flatten();
            all.next()
                .is_some_and(|first| all.all(|own| own.dtype() == first.dtype() && own.is_beside(first)))
        })
    }
}

/// At least this many `cubes`, in rows that every device can launch. A kernel ends those that are left over.
pub(super) fn grid(cubes: usize) -> CubeCount {
    let rows = cubes.div_ceil(1 << 15);
    CubeCount::Static(cubes.div_ceil(rows) as u32, rows as u32, 1)
}
