//! One layer of the text encoder.

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_ops::nn::{gelu, sigmoid};

use super::ClipTextConfig;
use crate::layers::{Dense, Init, LayerNorm, SelfAttention};

#[derive(Module, Debug)]
pub(super) struct Layer {
    self_attn: SelfAttention,
    layer_norm1: LayerNorm,
    mlp: Mlp,
    layer_norm2: LayerNorm,
    quick_gelu: bool,
}

#[derive(Module, Debug)]
struct Mlp {
    fc1: Dense,
    fc2: Dense,
}

impl Layer {
    pub(super) fn new(init: &mut Init, config: &ClipTextConfig) -> Self {
        let width = config.width;
        Self {
            self_attn: SelfAttention::new(init, width, config.heads),
            layer_norm1: LayerNorm::new(init, width).with_epsilon(config.epsilon),
            mlp: Mlp {
                fc1: Dense::new(init, width, config.mlp_width),
                fc2: Dense::new(init, config.mlp_width, width),
            },
            layer_norm2: LayerNorm::new(init, width).with_epsilon(config.epsilon),
            quick_gelu: config.quick_gelu,
        }
    }

    /// `[B, L, D]` to the same. The mask is causal; padding is not masked.
    pub(super) fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let x = x.clone() + self.self_attn.forward(self.layer_norm1.forward(x), true);

        let hidden = self.mlp.fc1.forward(self.layer_norm2.forward(x.clone()));
        let hidden = if self.quick_gelu { hidden.clone() * sigmoid(hidden * 1.702) } else { gelu(hidden) };
        x + self.mlp.fc2.forward(hidden)
    }
}
