//! Hallo under classifier-free guidance, as it is sampled.

use burn::tensor::Tensor;
use gradzoo_ops::widened;

use super::denoiser::Animation;
use super::face::ImageProjection;
use super::reference::Bank;
use super::{Encoded, Hallo, HalloConditions};
use crate::InputError;
use crate::input::{ANY, check_shape};
use crate::layers::take_rows;

/// The denoiser of one clip, for a [`Sampler`](crate::Sampler). The reference UNet has run once, for all steps.
pub struct GuidedHallo<'a> {
    model: &'a Hallo,
    shape: [usize; 5],
    wanted: Encoded,
    /// What the guidance leads away from. Without guidance there is none.
    unwanted: Option<Encoded>,
    scale: f64,
}

impl Hallo {
    /// Prepares to sample one clip of this `shape` `[1, C, F, H, W]`. At a `scale` of 1 or below there is no guidance.
    ///
    /// Guidance leads away from a clip with a zero face embedding, no face region, no audio and no reference image.
    /// That clip keeps its motion frames. [Tiling](HalloConditions::with_original_tiling) mixes the two up.
    pub fn guided(
        &self,
        conditions: &HalloConditions,
        shape: [usize; 5],
        scale: f64,
    ) -> Result<GuidedHallo<'_>, InputError> {
        check_shape("latents", shape, [1, ANY, ANY, ANY, ANY])?;
        conditions.check(&self.config, "latents", shape)?;
        let (frames, images) = (shape[2], conditions.ref_image_latents.clone());
        // The bank has the unwanted clip, if there is one, and then the wanted.
        let (clips, per_clip) = (if scale > 1.0 { 2 } else { 1 }, images.dims()[0]);
        let mut faces = vec![conditions.face_emb.zeros_like(); clips - 1];
        faces.push(conditions.face_emb.clone());
        let face_tokens = self.imageproj.call(Tensor::cat(faces, 0), ImageProjection::forward);
        let mut bank = Bank::default();
        if conditions.has_image {
            let context = take_rows(face_tokens.clone(), conditions.owners(clips, per_clip));
            bank = Bank::of(&self.reference_unet, images.repeat_dim(0, clips), context)?;
        }

        let silent = conditions.clone().without_audio();
        let encoded = |clip: usize, conditions: &HalloConditions| Encoded {
            face_tokens: face_tokens.clone().narrow(0, clip, 1),
            region: None,
            animation: Animation {
                bank: bank.clone(),
                audio: self.audio_tokens(conditions),
                masks: conditions.masks.clone(),
                scales: conditions.motion_scale,
                reference_rows: Vec::new(),
                motion_rows: (clip * per_clip + 1..(clip + 1) * per_clip).collect(),
            },
        };
        let mut wanted = encoded(clips - 1, conditions);
        let owners = conditions.owners(clips, frames).skip((clips - 1) * frames);
        wanted.animation.reference_rows = owners.map(|clip| clip * per_clip).collect();
        wanted.region = Some(self.region_features(conditions, frames));
        Ok(GuidedHallo {
            model: self,
            shape,
            wanted,
            unwanted: (clips > 1).then(|| encoded(0, &silent)),
            scale,
        })
    }
}

impl GuidedHallo<'_> {
    /// `latents` `[1, C, F, H, W]` to the guided prediction, of the same shape, in f32 at least.
    pub fn predict(&self, latents: Tensor<5>, timestep: f32) -> Result<Tensor<5>, InputError> {
        check_shape("latents", latents.dims(), self.shape)?;
        let denoise = |encoded: &Encoded| {
            self.model.denoise(latents.clone(), &[timestep], encoded.clone()).map(widened)
        };
        let wanted = denoise(&self.wanted)?;
        let Some(unwanted) = self.unwanted.as_ref().map(denoise).transpose()? else {
            return Ok(wanted);
        };
        Ok(unwanted.clone() + (wanted - unwanted) * self.scale)
    }
}

impl std::fmt::Debug for GuidedHallo<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("GuidedHallo").field("scale", &self.scale).finish_non_exhaustive()
    }
}
