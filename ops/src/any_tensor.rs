//! A float tensor whose rank is a run-time value.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchAutodiffContext, DispatchTensor, TensorMetadata};
use burn::module::ParamId;
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, Gradients, Shape, Tensor, TensorData};

use crate::devices;

/// A float tensor of any rank, so that a module's parameters or a block's inputs fit in one list.
///
/// Like a [`Tensor`], it is a cheap handle: clones share their storage and their place in the graph.
#[derive(Clone, Debug)]
pub struct AnyTensor(pub(crate) DispatchTensor);

impl<const D: usize> From<Tensor<D>> for AnyTensor {
    fn from(tensor: Tensor<D>) -> Self {
        Self(tensor.into_dispatch())
    }
}

impl AnyTensor {
    /// Builds a constant in the device's float type.
    pub fn from_data(data: TensorData, device: &Device) -> Self {
        Self::build(data, device, None)
    }

    /// Builds a constant in the float type of `data`.
    pub fn from_data_as_stored(data: TensorData, device: &Device) -> Self {
        let dtype = data.dtype();
        Self::build(data, device, Some(dtype))
    }

    fn build(data: TensorData, device: &Device, wanted: Option<DType>) -> Self {
        let (bytes, shape, dtype) = data.into_parts();
        let (flat, plain) =
            (TensorData::from_bytes(bytes, [shape.num_elements()], dtype), device.clone().without_autodiff());
        let flat = match wanted {
            Some(dtype) => Tensor::<1>::from_data(flat, (&plain, dtype)),
            None => Tensor::<1>::from_data(flat, &plain),
        };
        Self::from(flat).reshape(shape.as_slice()).constant_on(device)
    }

    /// Gives the tensor its rank back.
    ///
    /// # Panics
    /// If the rank is not `D`.
    pub fn into_ranked<const D: usize>(self) -> Tensor<D> {
        assert_eq!(self.0.rank(), D, "the tensor has shape {:?}", self.shape());
        Tensor::from_dispatch(self.0)
    }

    /// The size of each dimension.
    pub fn shape(&self) -> Vec<usize> {
        self.0.shape().as_slice().to_vec()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The device, with its autodiff and checkpointing settings.
    pub fn device(&self) -> Device {
        Device::new(self.0.device())
    }

    /// Whether a gradient can flow back through this tensor.
    pub fn is_tracked(&self) -> bool {
        self.dtype().is_float() && Dispatch::is_tracked(&self.0)
    }

    /// Whether this tensor is a leaf that receives a gradient.
    pub fn is_trainable(&self) -> bool {
        self.dtype().is_float() && Dispatch::float_is_require_grad(&self.0)
    }

    /// The same values without autodiff.
    pub fn without_autodiff(&self) -> Self {
        self.view().without_autodiff().into()
    }

    /// The same values outside any graph, on `device` and with its autodiff settings.
    pub fn constant_on(&self, device: &Device) -> Self {
        let mut plain = self.view().without_autodiff();
        let target = device.clone().without_autodiff();
        if plain.device() != target {
            plain = devices::moving(|| plain.to_device(&target));
        }
        match device.gradient_checkpointing_strategy() {
            Some(strategy) => plain.autodiff().with_gradient_checkpointing_strategy(strategy).into(),
            None => plain.into(),
        }
    }

    /// The same values outside any graph. Dropout and batch norm still see a tensor in training.
    pub fn constant(&self) -> Self {
        self.constant_on(&self.device())
    }

    /// The same values in the role of `other`: on its device, and a new trainable leaf if it is one.
    pub fn in_place_of(&self, other: &Self) -> Self {
        self.constant_on(&other.device()).into_leaf(other.is_trainable())
    }

    /// Makes a constant trainable, if `trainable` and if it has autodiff.
    pub fn into_leaf(self, trainable: bool) -> Self {
        let has_autodiff = self.0.autodiff != DispatchAutodiffContext::Disabled;
        if trainable && has_autodiff { self.into_view().require_grad().into() } else { self }
    }

    /// Takes this leaf's gradient out of `gradients`.
    pub fn take_gradient(&self, gradients: &mut Gradients) -> Option<Self> {
        self.view().grad_remove(gradients).map(Self::from)
    }

    /// This leaf's gradient, which stays in `gradients`.
    pub fn gradient(&self, gradients: &Gradients) -> Option<Self> {
        self.view().grad(gradients).map(Self::from)
    }

    /// The gradient of the parameter with this `id` and `rank`, from what Burn's optimizers take.
    pub fn registered(gradients: &GradientsParams, id: ParamId, rank: usize) -> Option<Self> {
        match rank {
            1 => gradients.get::<1>(id).map(Self::from),
            2 => gradients.get::<2>(id).map(Self::from),
            3 => gradients.get::<3>(id).map(Self::from),
            4 => gradients.get::<4>(id).map(Self::from),
            5 => gradients.get::<5>(id).map(Self::from),
            6 => gradients.get::<6>(id).map(Self::from),
            7 => gradients.get::<7>(id).map(Self::from),
            _ => gradients.get::<8>(id).map(Self::from),
        }
    }

    /// Puts this in `gradients`, as that of the parameter with this `id`. Burn keeps it under its rank.
    pub fn register(self, id: ParamId, gradients: &mut GradientsParams) {
        match self.0.rank() {
            1 => gradients.register::<1>(id, self.into_ranked()),
            2 => gradients.register::<2>(id, self.into_ranked()),
            3 => gradients.register::<3>(id, self.into_ranked()),
            4 => gradients.register::<4>(id, self.into_ranked()),
            5 => gradients.register::<5>(id, self.into_ranked()),
            6 => gradients.register::<6>(id, self.into_ranked()),
            7 => gradients.register::<7>(id, self.into_ranked()),
            _ => gradients.register::<8>(id, self.into_ranked()),
        }
    }

    /// The same elements under another shape.
    pub fn reshape(self, shape: &[usize]) -> Self {
        Self(Dispatch::float_reshape(self.0, Shape::from(shape.to_vec())))
    }

    /// All elements in row-major order.
    pub fn flatten(self) -> Tensor<1> {
        let count = self.0.shape().num_elements();
        self.reshape(&[count]).into_ranked()
    }

    /// The same values in another float type.
    pub fn cast(self, dtype: DType) -> Self {
        #[cfg(feature = "gpu")]
        if let Some(cast) = crate::gpu::elements::cast(&self, dtype) {
            return cast;
        }
        self.into_view().cast(dtype).into()
    }

    /// Zeros of the same shape and type, without autodiff.
    pub fn zeros_like(&self) -> Self {
        let plain = self.without_autodiff().0;
        Self(Dispatch::float_zeros(plain.shape(), &plain.device(), plain.dtype().into()))
    }

    /// Copies the values to the host.
    pub fn to_data(&self) -> TensorData {
        self.view().without_autodiff().into_data()
    }

    /// Reaches the methods of `Tensor` that never look at the rank. Its stated rank is false.
    fn into_view(self) -> Tensor<1> {
        Tensor::from_dispatch(self.0)
    }

    fn view(&self) -> Tensor<1> {
        self.clone().into_view()
    }
}

impl std::ops::Add for AnyTensor {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(Dispatch::float_add(self.0, other.0))
    }
}

impl std::ops::Mul<f64> for AnyTensor {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self(Dispatch::float_mul_scalar(self.0, factor.into()))
    }
}
