//! Self-attention along time.

use burn::module::Module;
use burn::tensor::{DType, Device, Tensor, TensorData};
use gradzoo_ops::Rng;
use gradzoo_ops::nn::attention;

use super::{Dense, Init};
use crate::InputError;
use crate::input::{ANY, check_shape};

/// Lets each pixel of a clip attend to the same pixel in all frames, without a mask.
///
/// It is Tune-A-Video's `attn_temp` and the attention of Hallo's motion modules, and has their parameter names.
/// The norm before it and the residual around it are the caller's.
///
/// ```
/// use burn::prelude::*;
/// use gradzoo_models::TemporalAttention;
/// use gradzoo_ops::Rng;
///
/// let (device, mut rng) = (Device::flex(), Rng::new(0));
/// let attention = TemporalAttention::new(16, 4, &rng, &device)?.with_position_encoding();
/// let video: Tensor<5> = rng.normal(&[2, 16, 5, 8, 8], 1.0, &device).into_ranked();
/// let mixed = video.clone() + attention.forward(video)?;
/// assert_eq!(mixed.dims(), [2, 16, 5, 8, 8]);
/// # Ok::<(), gradzoo_models::InputError>(())
/// ```
#[derive(Module, Debug)]
pub struct TemporalAttention {
    to_q: Dense,
    to_k: Dense,
    to_v: Dense,
    to_out: [Dense; 1],
    channels: usize,
    heads: usize,
    encodes_position: bool,
}

impl TemporalAttention {
    /// Builds the layer with random weights. `heads` must divide `channels`.
    pub fn new(channels: usize, heads: usize, rng: &Rng, device: &Device) -> Result<Self, InputError> {
        if channels == 0 {
            return Err(InputError::new("channels", "at least 1", channels));
        }
        if !channels.is_multiple_of(heads) {
            return Err(InputError::new("heads", format!("a divisor of the {channels} channels"), heads));
        }
        Ok(Self::build(&mut Init::new(rng, "temporal attention", device), channels, heads))
    }

    pub(crate) fn build(init: &mut Init, channels: usize, heads: usize) -> Self {
        let [to_q, to_k, to_v] = std::array::from_fn(|_| Dense::without_bias(init, channels, channels));
        let to_out = [Dense::new(init, channels, channels)];
        Self { to_q, to_k, to_v, to_out, channels, heads, encodes_position: false }
    }

    /// Adds a sinusoid of each frame's index to the input, as Hallo does. Without it the order of frames is unseen.
    pub fn with_position_encoding(self) -> Self {
        Self { encodes_position: true, ..self }
    }

    /// Sets the last weight to zero, as Tune-A-Video starts it. The layer then returns only its bias.
    pub fn with_zero_output(self) -> Self {
        Self { to_out: self.to_out.map(Dense::with_zero_weight), ..self }
    }

    /// `[B, C, F, H, W]` to the same.
    pub fn forward(&self, video: Tensor<5>) -> Result<Tensor<5>, InputError> {
        check_shape("video", video.dims(), [ANY, self.channels, ANY, ANY, ANY])?;
        let by_pixel = video.permute([0, 3, 4, 2, 1]);
        let shape = by_pixel.dims();
        Ok(self.sequences(by_pixel.flatten(0, 2)).reshape(shape).permute([0, 4, 3, 1, 2]))
    }

    /// `[B * H * W, F, C]` to the same.
    pub(crate) fn sequences(&self, mut x: Tensor<3>) -> Tensor<3> {
        if self.encodes_position {
            let positions = position_encoding(x.dims()[1], self.channels, &x.device(), x.dtype());
            x = x + positions;
        }
        let [queries, keys, values] =
            [&self.to_q, &self.to_k, &self.to_v].map(|layer| layer.forward(x.clone()));
        self.to_out[0].forward(attention(queries, keys, values, self.heads, false))
    }
}

/// `[1, F, C]`, with sines in the even channels and cosines in the odd ones.
pub(crate) fn position_encoding(frames: usize, channels: usize, device: &Device, dtype: DType) -> Tensor<3> {
    let value = |index: usize| {
        let (frame, channel) = (index / channels, index % channels);
        let angle = frame as f64 * 10000f64.powf(-((channel & !1) as f64) / channels as f64);
        if channel % 2 == 0 { angle.sin() } else { angle.cos() }
    };
    Tensor::from_data(
        TensorData::new((0..frames * channels).map(value).collect(), [1, frames, channels]),
        (device, dtype),
    )
}
