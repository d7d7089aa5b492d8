//! Between Burn's tensors and the CPU's kernels: reading without a copy, and one step in the graph for a whole kernel.

use std::ops::Deref;

use burn::backend::autodiff::checkpoint::base::Checkpointer;

use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::flex::FlexTensor;
use burn::backend::ops::FloatTensorOps;
use burn::backend::{
    Autodiff, AutodiffBackend, BackendTensor, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind,
    Flex, TensorMetadata,
};
use burn::tensor::{Bytes, DType, GradientCheckpointingStrategy, Shape, Tensor, TensorData};

use crate::AnyTensor;
use crate::cpu::pairs::Arithmetic;
use crate::cpu::stored::{self, Kept, Stored};
use crate::vjp::record;

/// The values of a tensor on the CPU, in its own type and layout.
#[derive(Clone)]
pub(crate) struct Host(FlexTensor);

/// The same as f32 in row-major order. They are copied only if they were not that.
pub(crate) struct Floats(FlexTensor);

/// The same as f32 or as bf16, in row-major order.
pub(crate) struct Values(Host);

impl Host {
    /// None on a GPU, in f64, and without elements.
    pub(crate) fn of(tensor: &AnyTensor) -> Option<Self> {
        let tensor = match &tensor.0.kind {
            DispatchTensorKind::Flex(BackendTensor::Float(plain)) => plain.clone(),
            _ => Autodiff::<Flex>::inner(with_graph(tensor)?.clone()),
        };
        let is_narrow = matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::BF16);
        (is_narrow && tensor.layout().num_elements() > 0).then_some(Self(tensor))
    }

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

    pub(crate) fn into_tensor<const D: usize>(self) -> Tensor<D> {
        let kind = DispatchTensorKind::Flex(BackendTensor::Float(self.0));
        Tensor::from_dispatch(DispatchTensor { kind, autodiff: DispatchAutodiffContext::Disabled })
    }
}

pub(crate) fn any<const D: usize>(tensor: &Tensor<D>) -> Option<AnyTensor> {
    Some(tensor.clone().into())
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

type WithGraph = burn::backend::tensor::FloatTensor<Autodiff<Flex>>;

fn with_graph(tensor: &AnyTensor) -> Option<&WithGraph> {
    let DispatchTensorKind::Autodiff(inner) = &tensor.0.kind else {
        return None;
    };
    match &**inner {
        DispatchTensorKind::Flex(BackendTensor::Autodiff(tensor)) => Some(tensor),
        _ => None,
    }
}

/// The inputs of a kernel, some of which may be absent.
pub(crate) struct Inputs<const N: usize> {
    tensors: [Option<AnyTensor>; N],
    /// Whether each needs a gradient.
    pub(crate) wanted: [bool; N],
}

impl<const N: usize> Inputs<N> {
    /// With their values, unless one of them is not for the kernels.
    pub(crate) fn of(tensors: [Option<AnyTensor>; N]) -> Option<(Self, [Option<Host>; N])> {
        let values = tensors.each_ref().map(|tensor| Host::of(tensor.as_ref()?));
        let wanted = tensors
            .each_ref()
            .map(|tensor| tensor.as_ref().and_then(with_graph).is_some_and(|own| own.is_tracked()));
        let fits = tensors.iter().zip(&values).all(|(tensor, values)| tensor.is_some() == values.is_some());
        fits.then_some((Self { tensors, wanted }, values))
    }

    /// Makes `output` a function of them. `backward` gets its gradient, and returns at least those that are wanted.
    pub(crate) fn attach<const D: usize>(
        self,
        output: Host,
        backward: impl FnOnce(&[f32]) -> [Option<Vec<f32>>; N] + Send + 'static,
    ) -> Tensor<D> {
        let pass = |gradient: Host| backward(&gradient.into_floats()).map(|found| found.map(Kept::F32));
        self.attach_pass(output, Box::new(pass))
    }

    /// The same for a kernel that widens and rounds bf16 as it goes.
    pub(crate) fn attach_as_stored<const D: usize>(
        self,
        output: Host,
        backward: impl FnOnce(Stored<'_>) -> [Option<Kept>; N] + Send + 'static,
    ) -> Tensor<D> {
        self.attach_pass(output, Box::new(|gradient| backward(gradient.values().stored())))
    }

    fn attach_pass<const D: usize>(self, output: Host, backward: Pass<N>) -> Tensor<D> {
        let contexts = || self.tensors.iter().flatten().map(|tensor| tensor.0.autodiff);
        let checkpointing = contexts().find(|context| {
            *context == DispatchAutodiffContext::Enabled(GradientCheckpointingStrategy::Balanced)
        });
        let Some(autodiff) = checkpointing
            .or_else(|| contexts().find(|context| *context != DispatchAutodiffContext::Disabled))
        else {
            return output.into_tensor();
        };
        let tracked: [_; N] = std::array::from_fn(|index| {
            self.tensors[index].as_ref().filter(|_| self.wanted[index]).and_then(with_graph)
        });
        let idle = Autodiff::<Flex>::from_inner(output.0.clone());
        let output = if self.wanted.contains(&true) {
            let step = Step { backward, forms: tracked.map(|own| own.map(|own| (own.shape(), own.dtype()))) };
            record::<Flex, _, N>(step, tracked.map(|own| own.unwrap_or(&idle).node()), (), output.0)
        } else {
            idle
        };
        let kind =
            DispatchTensorKind::Autodiff(Box::new(DispatchTensorKind::Flex(BackendTensor::Autodiff(output))));
        Tensor::from_dispatch(DispatchTensor { kind, autodiff })
    }
}

type Pass<const N: usize> = Box<dyn FnOnce(Host) -> [Option<Kept>; N] + Send>;

struct Step<const N: usize> {
    backward: Pass<N>,
    /// Of the gradients that are wanted.
    forms: [Option<(Shape, DType)>; N],
}

impl<const N: usize> std::fmt::Debug for Step<N> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Step")
    }
}

impl<const N: usize> Backward<Flex, N> for Step<N> {
    type State = ();

    fn backward(self, ops: Ops<(), N>, grads: &mut Gradients, _: &mut Checkpointer) {
        let found = (self.backward)(Host(grads.consume::<Flex>(&ops.node)));
        for ((parent, form), gradient) in ops.parents.into_iter().zip(self.forms).zip(found) {
            if let Some((parent, (shape, dtype))) = parent.zip(form) {
                grads.register::<Flex>(parent.id, Host::new(gradient.expect("it is wanted"), shape, dtype).0);
            }
        }
    }
}
