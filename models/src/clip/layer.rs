//! One layer of the text encoder.

use burn::module::Module;
use burn::tensor::Tensor;
use burn::tensor::activation::sigmoid;
use gradzoo_ops::nn::{attention, gelu};

use super::ClipTextConfig;
use crate::layers::{Dense, Init, LayerNorm};

#[derive(Module, Debug)]
pub(super) struct Layer {
    self_attn: SelfAttention,
    layer_norm1: LayerNorm,
    mlp: Mlp,
    layer_norm2: LayerNorm,
    heads: usize,
    quick_gelu: bool,
}

#[derive(Module, Debug)]
struct SelfAttention {
    k_proj: Dense,
    v_proj: Dense,
    q_proj: Dense,
    out_proj: Dense,
}

#[derive(Module, Debug)]
struct Mlp {
    fc1: Dense,
    fc2: Dense,
}

impl Layer {
    pub(super) fn new(init: &mut Init, config: &ClipTextConfig) -> Self {
        let width = config.width;
        let [k_proj, v_proj, q_proj, out_proj] = std::array::from_fn(|_| Dense::new(init, width, width));
        Self {
            self_attn: SelfAttention { k_proj, v_proj, q_proj, out_proj },
            layer_norm1: LayerNorm::new(init, width).with_epsilon(config.epsilon),
            mlp: Mlp {
                fc1: Dense::new(init, width, config.mlp_width),
                fc2: Dense::new(init, config.mlp_width, width),
            },
            layer_norm2: LayerNorm::new(init, width).with_epsilon(config.epsilon),
            heads: config.heads,
            quick_gelu: config.quick_gelu,
        }
    }

    /// `[B, L, D]` to the same. The mask is causal; padding is not masked.
    pub(super) fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let SelfAttention { q_proj, k_proj, v_proj, out_proj } = &self.self_attn;
        let normed = self.layer_norm1.forward(x.clone());
        let [queries, keys, values] = [q_proj, k_proj, v_proj].map(|layer| layer.forward(normed.clone()));
        let x = x + out_proj.forward(attention(queries, keys, values, self.heads, true));

        let hidden = self.mlp.fc1.forward(self.layer_norm2.forward(x.clone()));
        let hidden = if self.quick_gelu { hidden.clone() * sigmoid(hidden * 1.702) } else { gelu(hidden) };
        x + self.mlp.fc2.forward(hidden)
    }
}
