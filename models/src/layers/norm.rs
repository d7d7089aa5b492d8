//! Group and layer norm, with the parameters called `weight` and `bias`. They compute in f32 at least.

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use gradzoo_ops::nn;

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

    /// [`forward`](Self::forward), then SiLU: `[B * frames, C, H, W]` to the same.
    pub(crate) fn then_silu(&self, x: Tensor<4>, frames: usize) -> Tensor<4> {
        self.run(x, frames, true)
    }

    /// `[B * frames, C, H, W]` to the same. Each run of `frames` rows shares its statistics.
    pub(crate) fn forward(&self, x: Tensor<4>, frames: usize) -> Tensor<4> {
        self.run(x, frames, false)
    }

    fn run(&self, x: Tensor<4>, frames: usize, silu: bool) -> Tensor<4> {
        nn::group_norm(x, [self.weight.val(), self.bias.val()], [frames, self.groups], self.epsilon, silu)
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
        nn::layer_norm(x, [self.weight.val(), self.bias.val()], self.epsilon)
    }
}
