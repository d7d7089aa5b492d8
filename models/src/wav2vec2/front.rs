//! The convolutions that turn samples into steps.

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use burn::tensor::ops::ConvOptions;
use gradzoo_checkpointing::Block;
use gradzoo_ops::cast;
use gradzoo_ops::nn::{conv2d, gelu};

use super::Wav2Vec2Config;
use crate::layers::{GroupNorm, Init, tokens};

#[derive(Module, Debug)]
pub(super) struct FrontEnd {
    conv_layers: Vec<Block<Layer>>,
}

#[derive(Module, Debug)]
struct Layer {
    conv: Conv1d,
    /// Only the first layer has it. It takes each channel by itself, over the whole sound.
    layer_norm: Option<GroupNorm>,
}

#[derive(Module, Debug)]
struct Conv1d {
    weight: Param<Tensor<3>>,
    bias: Option<Param<Tensor<1>>>,
    stride: usize,
}

impl FrontEnd {
    pub(super) fn new(init: &mut Init, config: &Wav2Vec2Config) -> Self {
        let (mut conv_layers, mut inputs) = (Vec::new(), 1);
        for layer in &config.convolutions {
            let (outputs, fan_in) = (layer.channels, inputs * layer.kernel);
            let conv = Conv1d {
                weight: init.normal([outputs, inputs, layer.kernel], (2.0 / fan_in as f32).sqrt()),
                bias: config.has_conv_bias.then(|| init.uniform([outputs], fan_in)),
                stride: layer.stride,
            };
            let layer_norm = conv_layers.is_empty().then(|| GroupNorm::new(init, outputs, outputs, 1e-5));
            conv_layers.push(Block::deterministic(Layer { conv, layer_norm }));
            inputs = outputs;
        }
        Self { conv_layers }
    }

    /// `[B, samples]` to `[B, steps, C]`.
    pub(super) fn forward(&self, sound: Tensor<2>) -> Tensor<3> {
        let [batch, samples] = sound.dims();
        let mut x = sound.reshape([batch, 1, 1, samples]);
        for layer in &self.conv_layers {
            x = layer.call(x, Layer::forward);
        }
        tokens(x)
    }
}

impl Layer {
    /// Pictures of one row, `[B, in, 1, T]` to `[B, out, 1, (T - kernel) / stride + 1]`.
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let Conv1d { weight, bias, stride } = &self.conv;
        let (weight, options) =
            (weight.val().unsqueeze_dim::<4>(2), ConvOptions::new([1, *stride], [0, 0], [1, 1], 1));
        let mut x = conv2d(cast(x, weight.dtype()), weight, bias.as_ref().map(Param::val), options);
        if let Some(norm) = &self.layer_norm {
            x = norm.forward(x, 1);
        }
        gelu(x)
    }
}
