//! The residual block.

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_checkpointing::Block;
use gradzoo_ops::nn::silu;

use super::UnetConfig;
use super::conditioning::Conditioning;
use crate::layers::{Conv, Dense, GroupNorm, Init};

#[derive(Module, Debug)]
pub(crate) struct Resnet {
    norm1: GroupNorm,
    conv1: Conv,
    time_emb_proj: Dense,
    norm2: GroupNorm,
    conv2: Conv,
    conv_shortcut: Option<Conv>,
}

impl Resnet {
    pub(super) fn new(init: &mut Init, config: &UnetConfig, inputs: usize, outputs: usize) -> Self {
        Self {
            norm1: GroupNorm::new(init, inputs, config.groups, config.epsilon),
            conv1: Conv::new(init, inputs, outputs, 3),
            time_emb_proj: Dense::new(init, config.time_width(), outputs),
            norm2: GroupNorm::new(init, outputs, config.groups, config.epsilon),
            conv2: Conv::new(init, outputs, outputs, 3),
            conv_shortcut: (inputs != outputs).then(|| Conv::new(init, inputs, outputs, 1)),
        }
    }

    /// Runs a marked resnet: `[B * F, inputs, H, W]` to `[B * F, outputs, H, W]`.
    pub(crate) fn call(block: &Block<Self>, x: Tensor<4>, conditioning: &Conditioning) -> Tensor<4> {
        block.call((x, conditioning.time.clone(), conditioning.norm_frames), Self::forward)
    }

    /// `[B, inputs, H, W]` and the time embedding `[B, T]` to `[B, outputs, H, W]`. The norms span `frames` rows.
    fn forward(&self, (x, time, frames): (Tensor<4>, Tensor<2>, usize)) -> Tensor<4> {
        let hidden = self.conv1.forward_beside_norm(self.norm1.then_silu(x.clone(), frames));
        let hidden = hidden + self.time_emb_proj.forward(silu(time)).unsqueeze_dims(&[2, 3]);
        let hidden = self.conv2.forward_beside_norm(self.norm2.then_silu(hidden, frames));
        match &self.conv_shortcut {
            Some(shortcut) => shortcut.forward(x) + hidden,
            None => x + hidden,
        }
    }
}
