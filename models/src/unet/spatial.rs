//! The spatial transformer, whose tokens attend to each other and to the context.

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_checkpointing::Block;

use super::UnetConfig;
use super::config::{Level, Variant};
use super::transformer::Transformer;
use crate::layers::{Attention, FeedForward, Init, LayerNorm, TemporalAttention, regroup, take_rows};

pub(super) type Spatial = Transformer<SpatialBlock>;

/// The context `[B * F, L, D]`, the tokens of a reference image `[B * F, H * W, C]` if there is one, and `F`.
type Beside = (Tensor<3>, Option<Tensor<3>>, usize);

#[derive(Module, Debug)]
pub(super) struct SpatialBlock {
    norm1: Block<LayerNorm>,
    attn1: Block<Attention>,
    norm2: LayerNorm,
    attn2: Attention,
    norm3: LayerNorm,
    ff: FeedForward,
    norm_temp: Option<LayerNorm>,
    attn_temp: Option<Block<TemporalAttention>>,
    fills_bank: bool,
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
            fills_bank: config.variant == Variant::Reference,
        })
    }

    /// `[B * F, C, H, W]` to the same. A reference UNet also returns what went into each self-attention.
    pub(super) fn forward(&self, (x, beside): (Tensor<4>, Beside)) -> (Tensor<4>, Vec<Tensor<3>>) {
        let mut bank = Vec::new();
        (self.around(x, |block, tokens| block.forward(tokens, &beside, &mut bank)), bank)
    }
}

impl SpatialBlock {
    /// `[B * F, H * W, C]` to the same.
    fn forward(&self, x: Tensor<3>, beside: &Beside, bank: &mut Vec<Tensor<3>>) -> Tensor<3> {
        let (context, reference, frames) = beside;
        let normed = self.norm1.call(x.clone(), LayerNorm::forward);
        bank.extend(self.fills_bank.then(|| normed.clone()));
        let visible = match reference {
            Some(reference) => Tensor::cat(vec![normed.clone(), reference.clone()], 1),
            None if self.attn_temp.is_some() => first_and_previous(&normed, *frames),
            None => normed.clone(),
        };
        let x =
            x + self.attn1.call((normed, visible), |attention, (x, visible)| attention.forward(x, visible));
        let x = x.clone() + self.attn2.forward(self.norm2.forward(x), context.clone());
        let x = x.clone() + self.ff.forward(self.norm3.forward(x));

        let (Some(norm), Some(attention)) = (&self.norm_temp, &self.attn_temp) else {
            return x;
        };
        let mixed = attention.call(regroup(norm.forward(x.clone()), *frames), TemporalAttention::sequences);
        let pixels = x.dims()[1];
        x + regroup(mixed, pixels)
    }
}

/// What a frame sees in sparse-causal attention, `[B * F, 2 * H * W, C]`. Frames 0 and 1 see frame 0 twice.
fn first_and_previous(x: &Tensor<3>, frames: usize) -> Tensor<3> {
    let rows = 0..x.dims()[0];
    let first = take_rows(x.clone(), rows.clone().map(|row| row - row % frames));
    let previous = take_rows(x.clone(), rows.map(|row| row - (row % frames).min(1)));
    Tensor::cat(vec![first, previous], 1)
}
