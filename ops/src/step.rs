//! One step in Burn's graph for a whole kernel, on the CPU or on a GPU.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, AutodiffBackend, Backend, BackendTensor, DispatchAutodiffContext, DispatchTensor,
    DispatchTensorKind, TensorMetadata,
};
use burn::tensor::{DType, GradientCheckpointingStrategy, Shape, Tensor};

use crate::AnyTensor;
use crate::vjp::record;

/// The values of a tensor, as the kernels of one backend take them.
pub(crate) trait Place: Sized + 'static {
    type Backend: Backend;

    /// The tensor, if it is of this backend.
    fn find(kind: &DispatchTensorKind) -> Option<&BackendTensor<Self::Backend>>;

    /// The way back.
    fn label(tensor: BackendTensor<Self::Backend>) -> DispatchTensorKind;

    /// Whether its size and its device suit the kernels.
    fn takes(tensor: &FloatTensor<Self::Backend>) -> bool;

    fn from_primitive(tensor: FloatTensor<Self::Backend>) -> Self;

    fn into_primitive(self) -> FloatTensor<Self::Backend>;

    /// None on another backend, in f64, and without elements.
    fn of(tensor: &AnyTensor) -> Option<Self> {
        let plain = match Self::find(&tensor.0.kind) {
            Some(BackendTensor::Float(plain)) => plain.clone(),
            _ => Autodiff::<Self::Backend>::inner(with_graph::<Self>(tensor)?.clone()),
        };
        let is_narrow = matches!(plain.dtype(), DType::F32 | DType::F16 | DType::BF16);
        (is_narrow && Self::takes(&plain)).then(|| Self::from_primitive(plain))
    }

    fn into_tensor<const D: usize>(self) -> Tensor<D> {
        let kind = Self::label(BackendTensor::Float(self.into_primitive()));
        Tensor::from_dispatch(DispatchTensor { kind, autodiff: DispatchAutodiffContext::Disabled })
    }
}

pub(crate) fn any<const D: usize>(tensor: &Tensor<D>) -> Option<AnyTensor> {
    Some(tensor.clone().into())
}

fn with_graph<P: Place>(tensor: &AnyTensor) -> Option<&FloatTensor<Autodiff<P::Backend>>> {
    let DispatchTensorKind::Autodiff(inner) = &tensor.0.kind else {
        return None;
    };
    match P::find(inner)? {
        BackendTensor::Autodiff(tensor) => Some(tensor),
        _ => None,
    }
}

/// The inputs of a kernel, some of which may be absent.
pub(crate) struct Inputs<P, const N: usize> {
    pub(crate) tensors: [Option<AnyTensor>; N],
    /// Whether each needs a gradient.
    pub(crate) wanted: [bool; N],
    place: std::marker::PhantomData<P>,
}

impl<P: Place, const N: usize> Inputs<P, N> {
    /// With their values, unless one of them is not for the kernels.
    pub(crate) fn of(tensors: [Option<AnyTensor>; N]) -> Option<(Self, [Option<P>; N])> {
        let values = tensors.each_ref().map(|tensor| P::of(tensor.as_ref()?));
        let wanted = tensors
            .each_ref()
            .map(|tensor| tensor.as_ref().and_then(with_graph::<P>).is_some_and(|own| own.is_tracked()));
        let fits = tensors.iter().zip(&values).all(|(tensor, values)| tensor.is_some() == values.is_some());
        fits.then_some((Self { tensors, wanted, place: std::marker::PhantomData }, values))
    }

    /// Makes `output` a function of them. `backward` gets its gradient, and returns at least those that are wanted.
    pub(crate) fn attach_pass<const D: usize>(
        self,
        output: P,
        backward: impl FnOnce(P) -> [Option<P>; N] + Send + 'static,
    ) -> Tensor<D> {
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
            self.tensors[index].as_ref().filter(|_| self.wanted[index]).and_then(with_graph::<P>)
        });
        let output = output.into_primitive();
        let idle = Autodiff::<P::Backend>::from_inner(output.clone());
        let output = if self.wanted.contains(&true) {
            let parents = tracked.map(|own| own.unwrap_or(&idle).node());
            let form = (output.shape(), output.dtype());
            record::<P::Backend, _, N>(Step::<P, N>(Box::new(backward)), parents, form, output)
        } else {
            idle
        };
        let kind = DispatchTensorKind::Autodiff(Box::new(P::label(BackendTensor::Autodiff(output))));
        Tensor::from_dispatch(DispatchTensor { kind, autodiff })
    }
}

struct Step<P, const N: usize>(Box<dyn FnOnce(P) -> [Option<P>; N] + Send>);

impl<P, const N: usize> std::fmt::Debug for Step<P, N> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Step")
    }
}

impl<P: Place, const N: usize> Backward<P::Backend, N> for Step<P, N> {
    /// The output's shape and type.
    type State = (Shape, DType);

    fn backward(self, ops: Ops<Self::State, N>, grads: &mut Gradients, _: &mut Checkpointer) {
        // A hand-written backward pass may have given anything, and a GPU's kernel would read it as it lies.
        let ((shape, dtype), mut gradient) = (ops.state, grads.consume::<P::Backend>(&ops.node));
        assert_eq!(gradient.shape(), shape, "a gradient must have the shape of its tensor");
        if gradient.dtype() != dtype {
            gradient = P::Backend::float_cast(gradient, dtype.into());
        }
        let found = self.0(P::from_primitive(gradient));
        for (parent, gradient) in ops.parents.into_iter().zip(found) {
            if let Some(parent) = parent {
                grads.register::<P::Backend>(parent.id, gradient.expect("it is wanted").into_primitive());
            }
        }
    }
}
