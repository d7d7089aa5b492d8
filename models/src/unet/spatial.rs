//! The spatial transformer, whose tokens attend to each other and to the context.

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_checkpointing::{Block, Tensors};
use gradzoo_ops::AnyTensor;

use super::UnetConfig;
use super::conditioning::Conditioning;
use super::config::Level;
use super::transformer::Transformer;
use crate::layers::{Attention, FeedForward, Init, LayerNorm, TemporalAttention, regroup, take_rows};

pub(crate) type Spatial = Transformer<SpatialBlock>;

#[derive(Clone)]
pub(crate) struct SpatialInput {
    /// `[B * F, C, H, W]`.
    pub(crate) x: Tensor<4>,
    /// `[B * F, L, D]`.
    pub(crate) context: Tensor<3>,
    /// Tokens `[B * F, N, C]` that the self-attentions see beside the picture's own.
    pub(crate) also_visible: Option<Tensor<3>>,
    pub(crate) frames: usize,
}

impl SpatialInput {
    pub(crate) fn new(x: Tensor<4>, conditioning: &Conditioning) -> Self {
        Self { x, context: conditioning.context.clone(), also_visible: None, frames: conditioning.frames }
    }
}

impl Tensors for SpatialInput {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        let (x, context, also_visible) = (self.x, self.context, self.also_visible).map_floats(replace);
        Self { x, context, also_visible, ..self }
    }
}

#[derive(Module, Debug)]
pub(crate) struct SpatialBlock {
    norm1: Block<LayerNorm>,
    attn1: Block<Attention>,
    norm2: LayerNorm,
    attn2: Attention,
    norm3: LayerNorm,
    ff: FeedForward,
    norm_temp: Option<LayerNorm>,
    attn_temp: Option<Block<TemporalAttention>>,
}

impl Spatial {
    pub(super) fn spatial(init: &mut Init, config: &UnetConfig, level: Level) -> Self {
        let (heads, inflated) = (level.heads, config.is_inflated());
        Self::new(init, config.transformer_sizes(level), |init, width| SpatialBlock {
            norm1: Block::probe(LayerNorm::new(init, width)),
            attn1: Block::probe(Attention::new(init, width, width, heads)),
            norm2: LayerNorm::new(init, width),
            attn2: Attention::new(init, width, config.context_width, heads),
            norm3: LayerNorm::new(init, width),
            ff: FeedForward::new(init, width),
            norm_temp: inflated.then(|| LayerNorm::new(init, width)),
            attn_temp: inflated
                .then(|| Block::probe(TemporalAttention::build(init, width, heads).with_zero_output())),
        })
    }

    /// `[B * F, C, H, W]` to the same.
    pub(crate) fn forward(&self, input: SpatialInput) -> Tensor<4> {
        self.around(input.x.clone(), |block, tokens| block.forward(tokens, &input).0)
    }

    /// The same, and the tokens `[B * F, H * W, C]` that went into each self-attention.
    pub(crate) fn forward_with_tokens(&self, input: SpatialInput) -> (Tensor<4>, Vec<Tensor<3>>) {
        let mut attended = Vec::new();
        let output = self.around(input.x.clone(), |block, tokens| {
            let (tokens, normed) = block.forward(tokens, &input);
            attended.push(normed);
            tokens
        });
        (output, attended)
    }
}

impl SpatialBlock {
    /// `[B * F, H * W, C]` to the same, and to what went into the self-attention.
    fn forward(&self, x: Tensor<3>, input: &SpatialInput) -> (Tensor<3>, Tensor<3>) {
        let SpatialInput { context, also_visible, frames, .. } = input;
        let normed = self.norm1.call(x.clone(), LayerNorm::forward);
        let visible = match also_visible {
            Some(others) => Tensor::cat(vec![normed.clone(), others.clone()], 1),
            None if self.attn_temp.is_some() => first_and_previous(&normed, *frames),
            None => normed.clone(),
        };
        let x = x + self
            .attn1
            .call((normed.clone(), visible), |attention, (x, visible)| attention.forward(x, visible));
        let x = x.clone() + self.attn2.forward(self.norm2.forward(x), context.clone());
        let x = x.clone() + self.ff.forward(self.norm3.forward(x));

        let (Some(norm), Some(attention)) = (&self.norm_temp, &self.attn_temp) else {
            return (x, normed);
        };
        let mixed = attention.call(regroup(norm.forward(x.clone()), *frames), TemporalAttention::sequences);
        let pixels = x.dims()[1];
        (x + regroup(mixed, pixels), normed)
    }
}

/// What a frame sees in sparse-causal attention, `[B * F, 2 * H * W, C]`. Frames 0 and 1 see frame 0 twice.
fn first_and_previous(x: &Tensor<3>, frames: usize) -> Tensor<3> {
    let rows = 0..x.dims()[0];
    let first = take_rows(x.clone(), rows.clone().map(|row| row - row % frames));
    let previous = take_rows(x.clone(), rows.map(|row| row - (row % frames).min(1)));
    Tensor::cat(vec![first, previous], 1)
}
