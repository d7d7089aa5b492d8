//! Between Burn's tensors and the CPU's kernels, which read them without a copy.

use std::ops::Deref;

use burn::backend::flex::FlexTensor;
use burn::backend::ops::FloatTensorOps;
use burn::backend::{BackendTensor, DispatchTensorKind, Flex, TensorMetadata};
use burn::tensor::{Bytes, DType, Shape, Tensor, TensorData};

use crate::cpu::pairs::Arithmetic;
use crate::cpu::stored::{self, Kept, Stored};
use crate::step::{self, Place};

/// The values of a tensor on the CPU, in its own type and layout.
#[derive(Clone)]
pub(crate) struct Host(FlexTensor);

/// The same as f32 in row-major order. They are copied only if they were not that.
pub(crate) struct Floats(FlexTensor);

/// The same as f32 or as bf16, in row-major order.
pub(crate) struct Values(Host);

impl Place for Host {
    type Backend = Flex;

    fn find(kind: &DispatchTensorKind) -> Option<&BackendTensor<Flex>> {
        match kind {
            DispatchTensorKind::Flex(tensor) => Some(tensor),
            _ => None,
        }
    }

    fn label(tensor: BackendTensor<Flex>) -> DispatchTensorKind {
        DispatchTensorKind::Flex(tensor)
    }

    fn takes(tensor: &FlexTensor) -> bool {
        tensor.layout().num_elements() > 0
    }

    fn from_primitive(tensor: FlexTensor) -> Self {
        Self(tensor)
    }

    fn into_primitive(self) -> FlexTensor {
        self.0
    }
}

impl Host {
    pub(crate) fn new(values: impl Into<Kept>, shape: impl Into<Shape>, dtype: DType) -> Self {
        let (bytes, own) = match values.into() {
            Kept::F32(values) if dtype == DType::BF16 => (Bytes::from_elems(stored::narrow(&values)), dtype),
            Kept::F32(values) => (Bytes::from_elems(values), DType::F32),
            Kept::Bf16(values) => (Bytes::from_elems(values), DType::BF16),
        };
        let tensor = FlexTensor::from_data(TensorData::from_bytes(bytes, shape.into(), own));
        Self(if own == dtype { tensor } else { Flex::float_cast(tensor, dtype.into()) })
    }

    /// For a kernel that widens bf16 as it goes.
    pub(crate) fn values(&self) -> Values {
        Values(match self.dtype() {
            DType::BF16 if self.bytes().is_some() => self.clone(),
            DType::BF16 => Self(self.0.to_contiguous()),
            _ => Self(self.floats().0),
        })
    }

    /// Its values if they are bf16, and lie in row-major order.
    fn bf16(&self) -> Option<&[u16]> {
        self.bytes().filter(|_| self.dtype() == DType::BF16).map(bytemuck::cast_slice)
    }

    pub(crate) fn floats(&self) -> Floats {
        self.clone().into_floats()
    }

    pub(crate) fn into_floats(self) -> Floats {
        if let Some(values) = self.bf16() {
            return Floats(Self::new(stored::widen(values), self.dims().to_vec(), DType::F32).0);
        }
        let wide =
            if self.0.dtype() == DType::F32 { self.0 } else { Flex::float_cast(self.0, DType::F32.into()) };
        Floats(if wide.is_contiguous() { wide } else { wide.to_contiguous() })
    }

    /// Its bytes in row-major order, if they lie so.
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        let ((start, end), size) = (self.0.layout().contiguous_offsets()?, self.dtype().size());
        Some(&self.0.bytes()[start * size..end * size])
    }

    pub(crate) fn dims(&self) -> &[usize] {
        self.0.layout().shape().as_slice()
    }

    pub(crate) fn dtype(&self) -> DType {
        self.0.dtype()
    }
}

/// How these `factors` are multiplied. Pairs take no digit from a factor that has more than bf16's.
pub(crate) fn arithmetic_of(factors: &[&Host]) -> Arithmetic {
    let are_bf16 = factors.iter().all(|factor| factor.dtype() == DType::BF16);
    Arithmetic::for_bf16().as_ref().ok().copied().filter(|_| are_bf16).unwrap_or(Arithmetic::F32)
}

impl Values {
    pub(crate) fn stored(&self) -> Stored<'_> {
        let wide = || Stored::F32(bytemuck::cast_slice(self.0.bytes().expect("they lie in row-major order")));
        self.0.bf16().map_or_else(wide, Stored::Bf16)
    }
}

impl Floats {
    /// It copies them first if another tensor shares them.
    pub(crate) fn as_mut(&mut self) -> &mut [f32] {
        let (start, count) = (self.0.layout().start_offset(), self.0.layout().num_elements());
        &mut self.0.storage_mut()[start..start + count]
    }

    pub(crate) fn into_tensor<const D: usize>(self) -> Tensor<D> {
        Host(self.0).into_tensor()
    }
}

impl Deref for Floats {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.0.storage()[self.0.layout().start_offset()..][..self.0.layout().num_elements()]
    }
}

/// The inputs of one of the CPU's kernels.
pub(crate) type Inputs<const N: usize> = step::Inputs<Host, N>;

impl<const N: usize> Inputs<N> {
    /// Makes `output` a function of them. `backward` gets its gradient, and returns at least those that are wanted.
    pub(crate) fn attach<const D: usize>(
        self,
        output: Host,
        backward: impl FnOnce(&[f32]) -> [Option<Vec<f32>>; N] + Send + 'static,
    ) -> Tensor<D> {
        let shaped = self.shaping();
        self.attach_pass(output, |gradient| {
            shaped(backward(&gradient.into_floats()).map(|found| found.map(Kept::F32)))
        })
    }

    /// The same for a kernel that widens and rounds bf16 as it goes.
    pub(crate) fn attach_as_stored<const D: usize>(
        self,
        output: Host,
        backward: impl FnOnce(Stored<'_>) -> [Option<Kept>; N] + Send + 'static,
    ) -> Tensor<D> {
        let shaped = self.shaping();
        self.attach_pass(output, |gradient| shaped(backward(gradient.values().stored())))
    }

    /// What gives each gradient that is wanted the shape and the type of its input.
    fn shaping(&self) -> impl FnOnce([Option<Kept>; N]) -> [Option<Host>; N] + use<N> {
        let mut forms: [_; N] = std::array::from_fn(|index| {
            self.tensors[index]
                .as_ref()
                .filter(|_| self.wanted[index])
                .map(|own| (own.0.shape(), own.dtype()))
        });
        move |mut found| {
            std::array::from_fn(|index| {
                let (shape, dtype) = forms[index].take()?;
                Some(Host::new(found[index].take()?, shape, dtype))
            })
        }
    }
}
