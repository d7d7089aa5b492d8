//! What Hallo is given beside the noisy clip.

use burn::tensor::Tensor;
use burn::tensor::activation::sigmoid;
use gradzoo_ops::{AnyTensor, Rng};

use super::HalloConfig;
use super::denoiser::BLANK_MOTION_FRAMES;
use crate::InputError;
use crate::input::{ANY, check_shape};

/// The original drops each condition in one step of this many.
const STEPS_PER_DROP: usize = 20;
const MASKS: [&str; 3] = ["full_mask", "face_mask", "lip_mask"];

/// The face, the earlier frames and the speech of a batch of clips.
#[derive(Clone, Debug)]
pub struct HalloConditions {
    pub(super) ref_image_latents: Tensor<4>,
    pub(super) face_emb: Tensor<2>,
    pub(super) face_region: Tensor<4>,
    pub(super) audio_emb: Tensor<5>,
    pub(super) masks: Vec<[Tensor<2>; 3]>,
    pub(super) motion_scale: [f64; 3],
    pub(super) has_audio: bool,
    pub(super) has_image: bool,
    pub(super) is_tiled: bool,
}

impl HalloConditions {
    /// Takes the inputs under the original's names. Their shapes are checked when the model gets them.
    ///
    /// | Input | Shape | Holds |
    /// |---|---|---|
    /// | `ref_image_latents` | `[B * (1 + M), C, H, W]` | For each clip its reference image, then its `M` motion frames, which are the frames just before it, oldest first |
    /// | `face_emb` | `[B, 512]` | The face's embedding |
    /// | `face_region` | `[B, 3, 8 * H, 8 * W]` | 1 where the face may be, and 0 elsewhere |
    /// | `audio_emb` | `[B, F, 5, 12, 768]` | Each frame's window of wav2vec2 features |
    /// | `masks` | `[B * F, pixels]` | For each level from the finest: `full_mask`, which is the background, `face_mask` and `lip_mask`. Frame `f` of clip `b` is row `b * F + f` |
    pub fn new(
        ref_image_latents: Tensor<4>,
        face_emb: Tensor<2>,
        face_region: Tensor<4>,
        audio_emb: Tensor<5>,
        masks: Vec<[Tensor<2>; 3]>,
    ) -> Self {
        Self {
            ref_image_latents,
            face_emb,
            face_region,
            audio_emb,
            masks,
            motion_scale: [1.0; 3],
            has_audio: true,
            has_image: true,
            is_tiled: false,
        }
    }

    /// Random conditions, with two motion frames, for latents of this `shape` `[B, C, F, H, W]`.
    ///
    /// `normal` draws from the standard normal distribution, in the shape that it is given.
    pub fn random(
        config: &HalloConfig,
        shape: [usize; 5],
        mut normal: impl FnMut(&[usize]) -> AnyTensor,
    ) -> Self {
        let shapes = Shapes::new(config, shape, 3);
        let mut mask = |shape: [usize; 2]| sigmoid(normal(&shape).into_ranked());
        let masks = shapes.masks.iter().map(|&shape| [shape; 3].map(&mut mask)).collect();
        Self::new(
            normal(&shapes.ref_image_latents).into_ranked(),
            normal(&shapes.face_emb).into_ranked(),
            normal(&shapes.face_region).into_ranked(),
            normal(&shapes.audio_emb).into_ranked(),
            masks,
        )
    }

    /// Puts zeros in the place of the audio tokens, as the original's `uncond_audio_fwd` does.
    pub fn without_audio(self) -> Self {
        Self { has_audio: false, ..self }
    }

    /// Leaves out the reference UNet, as the original's `uncond_img_fwd` does. Each clip then gets four all-zero
    /// motion frames. The face's embedding and region still count.
    pub fn without_image(self) -> Self {
        Self { has_image: false, ..self }
    }

    /// Drops the image and the audio of the whole batch as training does: each by itself, once in 20 calls.
    pub fn with_random_drops(self, rng: &mut Rng) -> Self {
        let [has_image, has_audio] =
            [self.has_image, self.has_audio].map(|has| rng.below(STEPS_PER_DROP) > 0 && has);
        Self { has_image, has_audio, ..self }
    }

    /// Whether the audio is kept.
    pub fn has_audio(&self) -> bool {
        self.has_audio
    }

    /// Whether the reference image is kept.
    pub fn has_image(&self) -> bool {
        self.has_image
    }

    /// Scales what the audio does to the background, the face and the lips. Training leaves all three at 1.
    pub fn with_motion_scale(self, motion_scale: [f64; 3]) -> Self {
        Self { motion_scale, ..self }
    }

    /// Deals out the face tokens and the reference images as the original does: row `i` gets those of clip `i % B`.
    ///
    /// With more than one clip, that gives rows another clip's face. It serves only to compare with the original.
    pub fn with_original_tiling(self) -> Self {
        Self { is_tiled: true, ..self }
    }

    /// For each of `clips * rows_per_clip` rows, the clip that it takes its features from.
    pub(super) fn owners(&self, clips: usize, rows_per_clip: usize) -> impl Iterator<Item = usize> {
        (0..clips * rows_per_clip)
            .map(move |row| if self.is_tiled { row % clips } else { row / rows_per_clip })
    }

    /// Checks the latents, which the caller knows as `name`, and every condition against them.
    pub(super) fn check(
        &self,
        config: &HalloConfig,
        name: &str,
        latents: [usize; 5],
    ) -> Result<(), InputError> {
        check_shape(name, latents, [ANY, config.denoiser.in_channels(), ANY, ANY, ANY])?;
        let ([clips, _, frames, ..], references) = (latents, self.ref_image_latents.dims()[0]);
        if references == 0 || references % clips != 0 {
            let expected =
                format!("a reference image and equally many motion frames for each of {clips} clips");
            return Err(InputError::new("ref_image_latents", expected, format!("{references} rows")));
        }
        let earlier = if self.has_image { references / clips - 1 } else { BLANK_MOTION_FRAMES };
        if earlier + frames > config.max_frames() {
            let expected = format!("at most {} frames, the motion frames included", config.max_frames());
            return Err(InputError::new(name, expected, format!("{frames} and {earlier} motion frames")));
        }

        let shapes = Shapes::new(config, latents, references / clips);
        check_shape("ref_image_latents", self.ref_image_latents.dims(), shapes.ref_image_latents)?;
        check_shape("face_emb", self.face_emb.dims(), shapes.face_emb)?;
        check_shape("face_region", self.face_region.dims(), shapes.face_region)?;
        check_shape("audio_emb", self.audio_emb.dims(), shapes.audio_emb)?;
        if self.masks.len() != shapes.masks.len() {
            return Err(InputError::new("masks", format!("{} levels", shapes.masks.len()), self.masks.len()));
        }
        for (level, (masks, shape)) in self.masks.iter().zip(shapes.masks).enumerate() {
            for (name, mask) in MASKS.iter().zip(masks) {
                check_shape(&format!("{name}.{level}"), mask.dims(), shape)?;
            }
        }
        Ok(())
    }
}

/// The shapes that go with some latents.
struct Shapes {
    ref_image_latents: [usize; 4],
    face_emb: [usize; 2],
    face_region: [usize; 4],
    audio_emb: [usize; 5],
    masks: Vec<[usize; 2]>,
}

impl Shapes {
    fn new(
        config: &HalloConfig,
        [clips, channels, frames, height, width]: [usize; 5],
        references: usize,
    ) -> Self {
        let ([steps, layers, audio_channels], scale) = (config.audio.window, config.locator.scale());
        let mask = |level: usize| [clips * frames, height.div_ceil(1 << level) * width.div_ceil(1 << level)];
        Self {
            ref_image_latents: [clips * references, channels, height, width],
            face_emb: [clips, config.image.embedding_width],
            face_region: [clips, config.locator.in_channels, scale * height, scale * width],
            audio_emb: [clips, frames, steps, layers, audio_channels],
            masks: (0..config.denoiser.levels()).map(mask).collect(),
        }
    }
}
