//! Hallo's motion module: a transformer along time.

use burn::module::Module;
use burn::tensor::Tensor;

use super::denoiser_config::HalloLayers;
use crate::layers::{FeedForward, Init, LayerNorm, TemporalAttention, regroup};
use crate::unet::{Sizes, Transformer};

#[derive(Module, Debug)]
pub(super) struct Motion {
    temporal_transformer: Transformer<MotionBlock>,
}

#[derive(Module, Debug)]
struct MotionBlock {
    attention_blocks: Vec<TemporalAttention>,
    norms: Vec<LayerNorm>,
    ff: FeedForward,
    ff_norm: LayerNorm,
}

impl Motion {
    pub(super) fn new(init: &mut Init, config: &HalloLayers, channels: usize) -> Self {
        let HalloLayers { heads, depth, groups, attentions, .. } = *config;
        let sizes = Sizes { channels, width: channels, heads, depth, groups, linear_projection: true };
        let block = |init: &mut Init, width| MotionBlock {
            attention_blocks: (0..attentions)
                .map(|_| TemporalAttention::build(init, width, heads).with_position_encoding())
                .collect(),
            norms: (0..attentions).map(|_| LayerNorm::new(init, width)).collect(),
            ff: FeedForward::new(init, width),
            ff_norm: LayerNorm::new(init, width),
        };
        Self { temporal_transformer: Transformer::new(init, sizes, block).with_zero_output() }
    }

    /// `[B * frames, C, H, W]` to the same.
    pub(super) fn forward(&self, (x, frames): (Tensor<4>, usize)) -> Tensor<4> {
        self.temporal_transformer.around(x, |block, tokens| {
            let pixels = tokens.dims()[1];
            regroup(block.forward(regroup(tokens, frames)), pixels)
        })
    }
}

impl MotionBlock {
    /// `[B * H * W, F, C]` to the same.
    fn forward(&self, mut x: Tensor<3>) -> Tensor<3> {
        for (norm, attention) in self.norms.iter().zip(&self.attention_blocks) {
            x = x.clone() + attention.sequences(norm.forward(x));
        }
        x.clone() + self.ff.forward(self.ff_norm.forward(x))
    }
}
