//! What passes through the UNet's stages, and what they are given beside it.

use burn::tensor::Tensor;
use gradzoo_checkpointing::Tensors;
use gradzoo_ops::AnyTensor;

use crate::layers::{fold, pixels, take_rows, unfold};

/// How many all-zero motion frames the original gives a clip whose reference image is dropped.
pub(crate) const BLANK_MOTION_FRAMES: usize = 4;

#[derive(Clone)]
pub(super) struct Flow {
    /// `[B * F, C, H, W]`.
    pub(super) x: Tensor<4>,
    /// The stack of skip connections.
    pub(super) skips: Vec<Tensor<4>>,
    /// One entry `[B * R, H * W, C]` for each spatial transformer, in the order in which they run. A clip has `R`
    /// rows: its reference image, then its motion frames. A reference UNet fills it, and Hallo's denoiser empties it.
    pub(super) bank: Vec<Tensor<3>>,
}

#[derive(Clone)]
pub(super) struct Conditioning {
    /// `[B * F, T]`.
    pub(super) time: Tensor<2>,
    /// `[B * F, L, D]`.
    pub(super) context: Tensor<3>,
    pub(super) frames: usize,
    /// How many frames a resnet's norms span.
    pub(super) norm_frames: usize,
    pub(super) animation: Option<Animation>,
}

/// What drives Hallo's denoiser.
#[derive(Clone)]
pub(crate) struct Animation {
    /// `[B * F, C, H, W]`, from the face locator.
    pub(crate) face: Tensor<4>,
    /// `[B * F, L, D]`.
    pub(crate) audio: Tensor<3>,
    /// For each level, those of the background, the face and the lips, `[B * F, H * W]`.
    pub(crate) masks: Vec<[Tensor<2>; 3]>,
    pub(crate) scales: [f64; 3],
    /// For each folded row, the clip whose reference image it sees.
    pub(crate) reference_clips: Vec<usize>,
}

impl Animation {
    /// Each row's reference image from an entry of the bank, `[B * F, H * W, C]`.
    pub(super) fn reference(&self, entry: &Tensor<3>, frames: usize) -> Tensor<3> {
        let rows_per_clip = entry.dims()[0] * frames / self.reference_clips.len();
        take_rows(entry.clone(), self.reference_clips.iter().map(|clip| clip * rows_per_clip))
    }
}

/// Puts each clip's motion frames in front of its `frames` in `x`, and says how many they are.
pub(super) fn with_motion_frames(
    x: Tensor<4>,
    frames: usize,
    entry: Option<Tensor<3>>,
) -> (Tensor<4>, usize) {
    let [rows, channels, height, width] = x.dims();
    let clips = rows / frames;
    let earlier = match entry.map(|entry| (entry.dims()[0] / clips - 1, entry)) {
        Some((0, _)) => return (x, 0),
        Some((count, entry)) => unfold(pixels(entry, height, width), 1 + count).narrow(2, 1, count),
        None => {
            Tensor::zeros([clips, channels, BLANK_MOTION_FRAMES, height, width], (&x.device(), x.dtype()))
        }
    };
    let count = earlier.dims()[2];
    (fold(Tensor::cat(vec![earlier, unfold(x, frames)], 2)), count)
}

impl Tensors for Flow {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        let (x, skips, bank) = (self.x, self.skips, self.bank).map_floats(replace);
        Self { x, skips, bank }
    }
}

impl Tensors for Conditioning {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        let (time, context, animation) = (self.time, self.context, self.animation).map_floats(replace);
        Self { time, context, animation, ..self }
    }
}

impl Tensors for Animation {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        let (face, audio, masks) = (self.face, self.audio, self.masks).map_floats(replace);
        Self { face, audio, masks, ..self }
    }
}
