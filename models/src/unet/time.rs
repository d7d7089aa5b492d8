//! The embedding of the timestep.

use burn::module::Module;
use burn::tensor::{Device, Tensor, TensorData};
use gradzoo_ops::nn::silu;

use crate::layers::{Dense, Init};

/// `[values.len(), width]`: cosines, then sines, then a zero if the width is odd.
///
/// The steps are in f32 and in diffusers' order, whose rounding of the large angles the weights were trained on.
pub(super) fn sinusoid(values: &[f32], width: usize, device: &Device) -> Tensor<2> {
    let half = width / 2;
    let frequencies: Vec<f32> =
        (0..half).map(|k| (-(10000f32.ln()) * k as f32 / half as f32).exp()).collect();
    let row = |&value: &f32| {
        let angles = frequencies.iter().map(move |frequency| value * frequency);
        angles.clone().map(f32::cos).chain(angles.map(f32::sin)).chain(std::iter::repeat_n(0.0, width % 2))
    };
    Tensor::from_data(TensorData::new(values.iter().flat_map(row).collect(), [values.len(), width]), device)
}

#[derive(Module, Debug)]
pub(super) struct TimeEmbedding {
    linear_1: Dense,
    linear_2: Dense,
}

impl TimeEmbedding {
    pub(super) fn new(init: &mut Init, inputs: usize, width: usize) -> Self {
        Self { linear_1: Dense::new(init, inputs, width), linear_2: Dense::new(init, width, width) }
    }

    /// `[B, inputs]` to `[B, width]`.
    pub(super) fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.linear_2.forward(silu(self.linear_1.forward(x)))
    }
}
