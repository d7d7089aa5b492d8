//! Group and layer norm, with the parameters called `weight` and `bias`. They compute in f32 at least.

use burn::module::{Module, Param};
use burn::tensor::{Tensor, module};
use gradzoo_ops::{cast, widened};

use super::Init;

#[derive(Module, Debug)]
pub(crate) struct GroupNorm {
    weight: Param<Tensor<1>>,
    bias: Param<Tensor<1>>,
    groups: usize,
    epsilon: f64,
}

impl GroupNorm {
    pub(crate) fn new(init: &mut Init, channels: usize, groups: usize, epsilon: f64) -> Self {
        Self { weight: init.constant([channels], 1.0), bias: init.constant([channels], 0.0), groups, epsilon }
    }

    /// [`forward`](Self::forward), then SiLU.
pub(crate) fn then_silu(&self, x: Tensor<4>, frames: usize) -> Tensor<4> {
burn::tensor::activation::silu(self.forward(x, frames))
}

/// `[B * frames, C, H, W]` to the same. Each run of `frames` rows shares its statistics.
    pub(crate) fn forward(&self, x: Tensor<4>, frames: usize) -> Tensor<4> {
        let ([batch, channels, height, width], dtype) = (x.dims(), x.dtype());
        let grouped = widened(x).reshape([
            batch / frames,
            frames,
            self.groups,
            channels / self.groups * height * width,
        ]);
        let mean = |x: Tensor<4>| if frames == 1 { x.mean_dim(3) } else { x.mean_dim(3).mean_dim(1) };
        let centred = grouped.clone() - mean(grouped);
        let deviation = (mean(centred.clone().square()) + self.epsilon).sqrt();
        let per_channel = |param: &Param<Tensor<1>>| widened(param.val()).reshape([1, channels, 1, 1]);
        let normed = (centred / deviation).reshape([batch, channels, height, width]);
        cast(normed * per_channel(&self.weight) + per_channel(&self.bias), dtype)
    }
}

#[derive(Module, Debug)]
pub(crate) struct LayerNorm {
    weight: Param<Tensor<1>>,
    bias: Param<Tensor<1>>,
    epsilon: f64,
}

impl LayerNorm {
    pub(crate) fn new(init: &mut Init, width: usize) -> Self {
        Self { weight: init.constant([width], 1.0), bias: init.constant([width], 0.0), epsilon: 1e-5 }
    }

    pub(crate) fn with_epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// `[…, D]` to the same.
    pub(crate) fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        let (dtype, weight, bias) = (x.dtype(), widened(self.weight.val()), widened(self.bias.val()));
        cast(module::layer_norm(widened(x), weight, Some(bias), self.epsilon), dtype)
    }
}
