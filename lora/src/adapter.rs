//! The adapter, as a reparameterization of a weight.

#![allow(non_snake_case, reason = "the fields are the published tensor names")]

use burn::module::{Module, Param, Reparameterization};
use burn::tensor::Tensor;
use gradzoo_ops::params::{self, BESIDE_WEIGHT, ParamInfo};
use gradzoo_ops::{AnyTensor, cast, nn, widened};

use crate::dora;
use crate::factors::Factors;
use crate::scale::Scale;

pub(crate) const DOWN: &str = "lora_A.weight";
pub(crate) const UP: &str = "lora_B.weight";
pub(crate) const MAGNITUDE: &str = "lora_magnitude_vector";

/// The factors have PyTorch's layout whatever the weight's is: `[rank, in, kernel…]` and `[out, rank, 1…]`.
#[derive(Module, Debug)]
pub(crate) struct Adapter<const D: usize> {
    lora_A: Factor<D>,
    lora_B: Factor<D>,
    /// Only in DoRA: `[out, 1…]`, or `[1, in, 1…]`.
    lora_magnitude_vector: Option<Param<Tensor<D>>>,
    pub(crate) scale: Scale,
    /// Whether the weight is `[in, out]`, as in Burn's `Linear`.
    transposed: bool,
}

#[derive(Module, Debug)]
struct Factor<const D: usize> {
    weight: Param<Tensor<D>>,
}

impl<const D: usize> Adapter<D> {
    /// `place` gives each tensor the device and the type of the weight.
    pub(crate) fn new(factors: Factors, transposed: bool, place: impl Fn(AnyTensor) -> AnyTensor) -> Self {
        let param = |value: AnyTensor| Param::from_tensor(place(value).into_ranked());
        Self {
            lora_A: Factor { weight: param(factors.down) },
            lora_B: Factor { weight: param(factors.up) },
            lora_magnitude_vector: factors.magnitude.map(param),
            scale: Scale::new(factors.scale),
            transposed,
        }
    }

    /// The adapter on `weight`, if it has one that can be applied as two thin products.
    pub(crate) fn on(weight: &Param<Tensor<D>>) -> Option<&Self> {
        let is_by_column = |magnitude: &Param<Tensor<D>>| dora::is_by_column(&magnitude.dims());
        let adapter = weight.reparameterization::<Self>().filter(|adapter| !adapter.transposed)?;
        (!adapter.lora_magnitude_vector.as_ref().is_some_and(is_by_column)).then_some(adapter)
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

    /// In DoRA, what the sum of `base` and the product is multiplied by, in the shape of the magnitude.
    pub(crate) fn gains(&self, base: AnyTensor) -> Option<Tensor<D>> {
        let magnitude = self.lora_magnitude_vector.as_ref()?.val();
        let [up, down] = [self.scaled_up(), self.down()].map(|factor| dora::as_matrix(&factor.into()));
        let mut matrix = dora::as_matrix(&base);
        let mut shape = base.shape();
        if self.transposed {
            matrix = matrix.transpose();
            shape.reverse();
        }
        let sum = AnyTensor::from(matrix + nn::matmul(up, down)).reshape(&shape);
        // Rounded like the magnitude, so that in half precision too the gains start at 1.
        let lengths = dora::lengths(&sum, &magnitude.dims()).cast(magnitude.dtype());
        let lengths = lengths.constant_on(&magnitude.device()).into_ranked();
        let dtype = magnitude.dtype();
        Some(cast(dora::gains(magnitude, lengths), dtype))
    }
}

impl<const D: usize> Reparameterization for Adapter<D> {
    const NAME: &'static str = BESIDE_WEIGHT;

    fn apply<const N: usize>(&self, base: Tensor<N>) -> Tensor<N> {
        let delta = nn::matmul(self.scaled_up().flatten::<2>(1, D - 1), self.down().flatten(1, D - 1));
        let delta = if self.transposed { delta.transpose() } else { delta };
        // In mixed precision the base is in half precision and the factors are not.
        let (shape, dtype) = (base.shape(), base.dtype());
        let gains = self.gains(base.clone().into());
        let mut sum = widened(base) + widened(delta).reshape(shape);
        if let Some(gains) = gains {
            let gains = if self.transposed { gains.transpose() } else { gains };
            sum = sum * widened(AnyTensor::from(gains).into_ranked());
        }
        cast(sum, dtype)
    }
}

pub(crate) fn is_factor(param: &ParamInfo) -> bool {
    param.reparameterizes.is_some() && [DOWN, UP, MAGNITUDE].iter().any(|part| param.name.ends_with(part))
}

/// The names of the adapters' tensors in field order: `….lora_A.weight`, `….lora_B.weight` and DoRA's `….lora_magnitude_vector`.
pub fn adapter_names<M: Module>(model: &M) -> Vec<String> {
    params::layout(model).into_iter().filter(is_factor).map(|param| param.name).collect()
}

/// Whether `name` is that of an adapter's up matrix, the factor that starts at zero.
pub fn is_up_matrix(name: &str) -> bool {
    name.strip_suffix(UP).is_some_and(|layer| layer.is_empty() || layer.ends_with('.'))
}
