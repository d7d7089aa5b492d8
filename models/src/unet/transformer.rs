//! The spatial transformer: pixels become tokens, attend to each other and to the context, and turn back.

use burn::module::Module;
use burn::tensor::Tensor;

use super::UnetConfig;
use super::config::Level;
use crate::layers::{Attention, FeedForward, GroupNorm, Init, LayerNorm, Projection};

/// The transformer's group norm does not follow `norm_eps`.
const GROUP_NORM_EPSILON: f64 = 1e-6;

#[derive(Module, Debug)]
pub(super) struct Transformer {
    norm: GroupNorm,
    proj_in: Projection,
    transformer_blocks: Vec<TransformerBlock>,
    proj_out: Projection,
}

impl Transformer {
    pub(super) fn new(init: &mut Init, config: &UnetConfig, level: Level) -> Self {
        let inner = level.width / level.heads * level.heads;
        Self {
            norm: GroupNorm::new(init, level.width, config.groups, GROUP_NORM_EPSILON),
            proj_in: Projection::new(init, level.width, inner, config.linear_projection),
            transformer_blocks: (0..level.depth)
                .map(|_| TransformerBlock::new(init, config, inner, level.heads))
                .collect(),
            proj_out: Projection::new(init, inner, level.width, config.linear_projection),
        }
    }

    /// `[B, C, H, W]` and the context `[B, L, D]` to `[B, C, H, W]`.
    pub(super) fn forward(&self, (x, context): (Tensor<4>, Tensor<3>)) -> Tensor<4> {
        let [.., height, width] = x.dims();
        let tokens = self.proj_in.to_tokens(self.norm.forward(x.clone()));
        let tokens =
            self.transformer_blocks.iter().fold(tokens, |tokens, block| block.forward(tokens, &context));
        x + self.proj_out.to_pixels(tokens, height, width)
    }
}

#[derive(Module, Debug)]
struct TransformerBlock {
    norm1: LayerNorm,
    attn1: Attention,
    norm2: LayerNorm,
    attn2: Attention,
    norm3: LayerNorm,
    ff: FeedForward,
}

impl TransformerBlock {
    fn new(init: &mut Init, config: &UnetConfig, width: usize, heads: usize) -> Self {
        Self {
            norm1: LayerNorm::new(init, width),
            attn1: Attention::new(init, width, width, heads),
            norm2: LayerNorm::new(init, width),
            attn2: Attention::new(init, width, config.context_width, heads),
            norm3: LayerNorm::new(init, width),
            ff: FeedForward::new(init, width),
        }
    }

    /// `[B, H * W, C]` to the same.
    fn forward(&self, x: Tensor<3>, context: &Tensor<3>) -> Tensor<3> {
        let normed = self.norm1.forward(x.clone());
        let x = x + self.attn1.forward(normed.clone(), normed);
        let x = x.clone() + self.attn2.forward(self.norm2.forward(x), context.clone());
        x.clone() + self.ff.forward(self.norm3.forward(x))
    }
}
