//! Hallo's audio module: three attentions to the audio, each masked to a part of the picture.

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_ops::cast;

use super::transformer::{Sizes, Transformer};
use crate::layers::{Attention, Conv, FeedForward, Init, LayerNorm, pixels, tokens};

pub(super) type Audio = Transformer<AudioBlock>;

/// The audio tokens `[B * F, L, D]`, then each branch's mask `[B * F, H * W]` and scale: background, face, lips.
type Beside = (Tensor<3>, [Tensor<2>; 3], [f64; 3]);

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
    pub(super) fn forward(&self, (x, beside): (Tensor<4>, Beside)) -> Tensor<4> {
        let [.., height, width] = x.dims();
        self.around(x, |block, tokens| block.forward(tokens, &beside, [height, width]))
    }
}

impl AudioBlock {
    /// `[B * F, H * W, C]` to the same.
    fn forward(
        &self,
        x: Tensor<3>,
        (audio, masks, scales): &Beside,
        [height, width]: [usize; 2],
    ) -> Tensor<3> {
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
