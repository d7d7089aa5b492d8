//! The autoencoder's down, mid and up blocks.

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_checkpointing::Block;

use gradzoo_ops::nn::attention;

use super::VaeConfig;
use crate::layers::{Conv, Dense, GroupNorm, Init, enlarge, pixels, tokens};

pub(super) const EPSILON: f64 = 1e-6;

/// Resnets, in the mid block with attention after the first, then perhaps a change of resolution.
#[derive(Module, Debug)]
pub(super) struct Stage {
    attentions: Vec<Block<SelfAttention>>,
    resnets: Vec<Resnet>,
    downsamplers: Vec<Sampler>,
    upsamplers: Vec<Sampler>,
}

#[derive(Module, Debug)]
struct Sampler {
    conv: Conv,
}

#[derive(Module, Debug)]
struct Resnet {
    norm1: GroupNorm,
    conv1: Conv,
    norm2: GroupNorm,
    conv2: Conv,
    conv_shortcut: Option<Conv>,
}

#[derive(Module, Debug)]
struct SelfAttention {
    group_norm: GroupNorm,
    to_q: Dense,
    to_k: Dense,
    to_v: Dense,
    to_out: [Dense; 1],
}

impl Stage {
    pub(super) fn new(
        init: &mut Init,
        config: &VaeConfig,
        inputs: usize,
        width: usize,
        layers: usize,
    ) -> Self {
        let resnet = |layer| {
            let inputs = if layer == 0 { inputs } else { width };
            Resnet {
                norm1: GroupNorm::new(init, inputs, config.groups, EPSILON),
                conv1: Conv::new(init, inputs, width, 3),
                norm2: GroupNorm::new(init, width, config.groups, EPSILON),
                conv2: Conv::new(init, width, width, 3),
                conv_shortcut: (inputs != width).then(|| Conv::new(init, inputs, width, 1)),
            }
        };
        Self {
            attentions: Vec::new(),
            resnets: (0..layers).map(resnet).collect(),
            downsamplers: Vec::new(),
            upsamplers: Vec::new(),
        }
    }

    pub(super) fn mid(init: &mut Init, config: &VaeConfig, width: usize) -> Self {
        let [to_q, to_k, to_v, to_out] = std::array::from_fn(|_| Dense::new(init, width, width));
        let group_norm = GroupNorm::new(init, width, config.groups, EPSILON);
        let attention = SelfAttention { group_norm, to_q, to_k, to_v, to_out: [to_out] };
        Self { attentions: vec![Block::probe(attention)], ..Self::new(init, config, width, width, 2) }
    }

    pub(super) fn halving(self, init: &mut Init, width: usize) -> Self {
        Self {
            downsamplers: vec![Sampler { conv: Conv::new(init, width, width, 3).with_stride(2).unpadded() }],
            ..self
        }
    }

    pub(super) fn doubling(self, init: &mut Init, width: usize) -> Self {
        Self { upsamplers: vec![Sampler { conv: Conv::new(init, width, width, 3) }], ..self }
    }

    /// `[B, C, H, W]` to its width and resolution.
    pub(super) fn forward(&self, mut x: Tensor<4>) -> Tensor<4> {
        for (index, resnet) in self.resnets.iter().enumerate() {
            x = resnet.forward(x);
            x = self
                .attentions
                .get(index)
                .into_iter()
                .fold(x, |x, attention| attention.call(x, SelfAttention::forward));
        }
        for sampler in &self.downsamplers {
            // Zeros go below and to the right only.
            for dim in [2, 3] {
                x = Tensor::cat(vec![x.clone(), x.narrow(dim, 0, 1).zeros_like()], dim);
            }
            x = sampler.conv.forward(x);
        }
        for sampler in &self.upsamplers {
            let [.., height, width] = x.dims();
            x = sampler.conv.forward_beside_norm(enlarge(x, 2 * height, 2 * width));
        }
        x
    }
}

impl Resnet {
    /// `[B, inputs, H, W]` to `[B, outputs, H, W]`.
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let hidden = self.conv1.forward_beside_norm(self.norm1.then_silu(x.clone(), 1));
        let hidden = self.conv2.forward_beside_norm(self.norm2.then_silu(hidden, 1));
        match &self.conv_shortcut {
            Some(shortcut) => shortcut.forward(x) + hidden,
            None => x + hidden,
        }
    }
}

impl SelfAttention {
    /// `[B, C, H, W]` to the same. Each pixel attends to all.
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let ([.., height, width], normed) = (x.dims(), tokens(self.group_norm.forward(x.clone(), 1)));
        let [queries, keys, values] =
            [&self.to_q, &self.to_k, &self.to_v].map(|layer| layer.forward(normed.clone()));
        x + pixels(self.to_out[0].forward(attention(queries, keys, values, 1, false)), height, width)
    }
}
