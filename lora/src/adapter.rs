//! The adapter, as a reparameterization of a weight.

#![allow(non_snake_case, reason = "the fields are the published tensor names")]

use burn::module::{Module, Param, Reparameterization};
use burn::tensor::Tensor;
use gradzoo_ops::params::{self, BESIDE_WEIGHT, ParamInfo};
use gradzoo_ops::{AnyTensor, cast, widened};

use crate::scale::Scale;

pub(crate) const DOWN: &str = "lora_A.weight";
pub(crate) const UP: &str = "lora_B.weight";

/// The factors have PyTorch's layout whatever the weight's is: `[rank, in, kernel…]` and `[out, rank, 1…]`.
#[derive(Module, Debug)]
pub(crate) struct Adapter<const D: usize> {
    lora_A: Factor<D>,
    lora_B: Factor<D>,
    pub(crate) scale: Scale,
    /// Whether the weight is `[in, out]`, as in Burn's `Linear`.
    transposed: bool,
}

#[derive(Module, Debug)]
struct Factor<const D: usize> {
    weight: Param<Tensor<D>>,
}

impl<const D: usize> Adapter<D> {
    pub(crate) fn new(down: AnyTensor, up: AnyTensor, scale: f64, transposed: bool) -> Self {
        let factor = |value: AnyTensor| Factor { weight: Param::from_tensor(value.into_ranked()) };
        Self { lora_A: factor(down), lora_B: factor(up), scale: Scale::new(scale), transposed }
    }

    /// The adapter on `weight`, if it has one that was made for a weight laid out `[out, in, …]`.
    pub(crate) fn on(weight: &Param<Tensor<D>>) -> Option<&Self> {
        weight.reparameterization::<Self>().filter(|adapter| !adapter.transposed)
    }

    pub(crate) fn down(&self) -> Tensor<D> {
        self.lora_A.weight.val()
    }

    pub(crate) fn up(&self) -> Tensor<D> {
        self.lora_B.weight.val()
    }

    /// The up matrix times the scale, which is cheaper than scaling the layer's output.
    pub(crate) fn scaled_up(&self) -> Tensor<D> {
        self.up() * self.scale.value
    }
}

impl<const D: usize> Reparameterization for Adapter<D> {
    const NAME: &'static str = BESIDE_WEIGHT;

    fn apply<const N: usize>(&self, base: Tensor<N>) -> Tensor<N> {
        let delta = self.scaled_up().flatten::<2>(1, D - 1).matmul(self.down().flatten(1, D - 1));
        let delta = if self.transposed { delta.transpose() } else { delta };
        // In mixed precision the base is in half precision and the factors are not.
        let (shape, dtype) = (base.shape(), base.dtype());
        cast(widened(base) + widened(delta).reshape(shape), dtype)
    }
}

pub(crate) fn is_factor(param: &ParamInfo) -> bool {
    param.reparameterizes.is_some() && (param.name.ends_with(DOWN) || param.name.ends_with(UP))
}

/// The names of the adapters' tensors, `….lora_A.weight` and `….lora_B.weight`, in field order.
pub fn adapter_names<M: Module>(model: &M) -> Vec<String> {
    params::layout(model).into_iter().filter(is_factor).map(|param| param.name).collect()
}

/// Whether `name` is that of an adapter's up matrix, the factor that starts at zero.
pub fn is_up_matrix(name: &str) -> bool {
    name.strip_suffix(UP).is_some_and(|layer| layer.is_empty() || layer.ends_with('.'))
}
