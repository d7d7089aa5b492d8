//! Hallo's audio module: three attentions to the audio, each masked to a part of the picture.

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_checkpointing::Tensors;
use gradzoo_ops::{AnyTensor, cast};

use crate::layers::{Attention, Conv, FeedForward, Init, LayerNorm, pixels, tokens};
use crate::unet::{Sizes, Transformer};

pub(super) type Audio = Transformer<AudioBlock>;

#[derive(Clone)]
pub(super) struct AudioInput {
    /// `[B * F, C, H, W]`.
    pub(super) x: Tensor<4>,
    /// `[B * F, L, D]`.
    pub(super) audio: Tensor<3>,
    /// `[B * F, H * W]` for each branch: the background, the face and the lips.
    pub(super) masks: [Tensor<2>; 3],
    pub(super) scales: [f64; 3],
}

impl Tensors for AudioInput {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        let (x, audio, masks) = (self.x, self.audio, self.masks).map_floats(replace);
        Self { x, audio, masks, ..self }
    }
}

#[derive(Module, Debug)]
pub(super) struct AudioBlock {
    zero_conv_full: Conv,
    zero_conv_face: Conv,
    zero_conv_lip: Conv,
    attn1: Attention,
    norm1: LayerNorm,
    attn2_0: Attention,
    attn2_1: Attention,
    attn2_2: Attention,
    norm2: LayerNorm,
    ff: FeedForward,
    norm3: LayerNorm,
}

impl Audio {
    pub(super) fn audio(init: &mut Init, sizes: Sizes, audio_width: usize) -> Self {
        Self::new(init, sizes, |init, width| {
            let [zero_conv_full, zero_conv_face, zero_conv_lip] =
                std::array::from_fn(|_| Conv::new(init, width, width, 1).zeroed());
            let [attn1, attn2_0, attn2_1, attn2_2] = [width, audio_width, audio_width, audio_width]
                .map(|visible| Attention::new(init, width, visible, sizes.heads));
            let [norm1, norm2, norm3] = std::array::from_fn(|_| LayerNorm::new(init, width));
            let ff = FeedForward::new(init, width);
            AudioBlock {
                zero_conv_full,
                zero_conv_face,
                zero_conv_lip,
                attn1,
                norm1,
                attn2_0,
                attn2_1,
                attn2_2,
                norm2,
                ff,
                norm3,
            }
        })
    }

    /// `[B * F, C, H, W]` to the same.
    pub(super) fn forward(&self, input: AudioInput) -> Tensor<4> {
        self.around(input.x.clone(), |block, tokens| block.forward(tokens, &input))
    }
}

impl AudioBlock {
    /// `[B * F, H * W, C]` to the same.
    fn forward(&self, x: Tensor<3>, input: &AudioInput) -> Tensor<3> {
        let AudioInput { audio, masks, scales, .. } = input;
        let [.., height, width] = input.x.dims();
        let normed = self.norm1.forward(x.clone());
        let mut x = x + self.attn1.forward(normed.clone(), normed);
        let normed = self.norm2.forward(x.clone());
        let branches = [
            (&self.attn2_0, &self.zero_conv_full),
            (&self.attn2_1, &self.zero_conv_face),
            (&self.attn2_2, &self.zero_conv_lip),
        ];
        for (((attention, conv), mask), &scale) in branches.into_iter().zip(masks).zip(scales) {
            // The convolution comes after the mask, so its bias reaches every pixel.
            let mask = cast(mask.clone(), x.dtype()).unsqueeze_dim(2);
            let masked = attention.forward(normed.clone(), audio.clone()) * mask;
            x = x + tokens(conv.forward(pixels(masked, height, width))) * scale;
        }
        x.clone() + self.ff.forward(self.norm3.forward(x))
    }
}
