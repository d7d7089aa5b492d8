//! The transformer of wav2vec2, whose norms come after the residuals.

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use burn::tensor::ops::ConvOptions;
use gradzoo_checkpointing::Block;
use gradzoo_ops::nn::{conv2d, gelu};
use gradzoo_ops::{cast, widened};

use super::Wav2Vec2Config;
use crate::layers::{Dense, Init, LayerNorm, SelfAttention, pixels, tokens};

#[derive(Module, Debug)]
pub(super) struct Encoder {
    pos_conv_embed: Block<Positions>,
    layer_norm: LayerNorm,
    layers: Vec<Block<Layer>>,
}

/// Stands in for a position encoding.
#[derive(Module, Debug)]
struct Positions {
    conv: NormedConv,
}

/// A grouped convolution under weight normalisation: tap `k` is `weight_v[.., k]`, scaled to the length `weight_g[k]`.
#[derive(Module, Debug)]
struct NormedConv {
    bias: Param<Tensor<1>>,
    weight_g: Param<Tensor<3>>,
    weight_v: Param<Tensor<3>>,
}

#[derive(Module, Debug)]
struct Layer {
    attention: SelfAttention,
    layer_norm: LayerNorm,
    feed_forward: FeedForward,
    final_layer_norm: LayerNorm,
}

#[derive(Module, Debug)]
struct FeedForward {
    intermediate_dense: Dense,
    output_dense: Dense,
}

impl Encoder {
    pub(super) fn new(init: &mut Init, config: &Wav2Vec2Config) -> Self {
        let Wav2Vec2Config { width, position_kernel: kernel, position_groups: groups, .. } = *config;
        let norm = |init: &mut Init| LayerNorm::new(init, width).with_epsilon(config.epsilon);
        let conv = NormedConv {
            bias: init.constant([width], 0.0),
            weight_g: init.constant([1, 1, kernel], (width as f32 / kernel as f32).sqrt()),
            weight_v: init.normal([width, width / groups, kernel], 1.0),
        };
        let layer_norm = norm(init);
        let layer = |_| {
            Block::deterministic(Layer {
                attention: SelfAttention::new(init, width, config.heads),
                layer_norm: norm(init),
                feed_forward: FeedForward {
                    intermediate_dense: Dense::new(init, width, config.mlp_width),
                    output_dense: Dense::new(init, config.mlp_width, width),
                },
                final_layer_norm: norm(init),
            })
        };
        let layers = (0..config.layers).map(layer).collect();
        Self { pos_conv_embed: Block::deterministic(Positions { conv }), layer_norm, layers }
    }

    /// `[B, T, D]` to what each layer returns, `[B, T, layers, D]`.
    pub(super) fn forward(&self, x: Tensor<3>) -> Tensor<4> {
        let mut x = self.layer_norm.forward(x.clone() + self.pos_conv_embed.call(x, Positions::forward));
        let mut outputs = Vec::new();
        for layer in &self.layers {
            x = layer.call(x, Layer::forward);
            outputs.push(x.clone());
        }
        Tensor::stack(outputs, 2)
    }
}

impl Positions {
    /// `[B, T, D]` to the same.
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let (weight, bias) = (self.conv.weight(), self.conv.bias.val());
        let ([width, per_group, _, kernel], steps) = (weight.dims(), x.dims()[1]);
        let x = pixels(x, 1, steps);
        // One group at a time, since only a convolution without groups has a fast kernel.
        let group = |first| {
            let (x, weight) =
                (x.clone().narrow(1, first, per_group), weight.clone().narrow(0, first, per_group));
            let options = ConvOptions::new([1, 1], [0, kernel / 2], [1, 1], 1);
            conv2d(x, weight, Some(bias.clone().narrow(0, first, per_group)), options)
        };
        let mixed = Tensor::cat((0..width).step_by(per_group).map(group).collect(), 1);
        // An even kernel gives one step too many.
        gelu(tokens(mixed.narrow(3, 0, steps)))
    }
}

impl NormedConv {
    /// `[D, D / groups, 1, kernel]`.
    fn weight(&self) -> Tensor<4> {
        let stored = self.weight_v.val();
        let (dtype, directions) = (stored.dtype(), widened(stored));
        let lengths = directions.clone().square().sum_dim(0).sum_dim(1).sqrt();
        cast(directions * (widened(self.weight_g.val()) / lengths), dtype).unsqueeze_dim(2)
    }
}

impl Layer {
    /// `[B, T, D]` to the same. Every step sees all others.
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let FeedForward { intermediate_dense, output_dense } = &self.feed_forward;
        let x = self.layer_norm.forward(x.clone() + self.attention.forward(x, false));
        self.final_layer_norm.forward(x.clone() + output_dense.forward(gelu(intermediate_dense.forward(x))))
    }
}
