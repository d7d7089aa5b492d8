//! Hallo's second stage: a portrait, animated by speech.

mod audio;
mod audio_projection;
mod conditions;
mod config;
mod denoiser;
mod denoiser_config;
mod face;
mod files;
mod motion;
mod reference;

use burn::module::Module;
use burn::tensor::{Device, Tensor, TensorData};
use gradzoo_checkpointing::Block;
use gradzoo_ops::{Rng, cast, widened};

pub use audio_projection::{AudioProjection, AudioProjectionConfig};
pub use conditions::HalloConditions;
pub use config::HalloConfig;
use denoiser::{Animation, HalloStage};
use face::{FaceLocator, ImageProjection};
use reference::Bank;

use crate::input::check_shape;
use crate::layers::{Init, fold, take_rows, unfold};
use crate::{InputError, Unet};

/// The deviation of the noise that all frames and pixels of a clip's channel share.
const NOISE_OFFSET: f32 = 0.05;
const SNR_CAP: f64 = 5.0;

/// Hallo's second stage. Parameter names are those of the published `net.pth`.
///
/// The original computes one thing with checkpointing and another without. This is always the first, which is what
/// the published weights were trained and are sampled with.
///
/// ```
/// use burn::prelude::*;
/// use gradzoo_models::{HalloConditions, HalloConfig};
/// use gradzoo_ops::Rng;
///
/// let (config, device, mut rng) = (HalloConfig::tiny(), Device::flex().autodiff(), Rng::new(0));
/// let model = config.init(&rng, &device);
/// let shape = [1, 4, 3, 9, 9];
/// let latents = rng.normal(&shape, 1.0, &device).into_ranked();
/// let conditions = HalloConditions::random(&config, shape, |shape| rng.normal(shape, 1.0, &device));
/// let conditions = conditions.with_random_drops(&mut rng);
/// assert!(model.loss(latents, &conditions, &mut rng)?.is_tracked());
/// # Ok::<(), gradzoo_models::InputError>(())
/// ```
#[derive(Module, Debug)]
pub struct Hallo {
    reference_unet: Unet,
    denoising_unet: Unet<HalloStage>,
    face_locator: Block<FaceLocator>,
    imageproj: Block<ImageProjection>,
    audioproj: Block<AudioProjection>,
    #[module(skip)]
    config: HalloConfig,
}

impl HalloConfig {
    /// Builds the model with random weights, which are not allocated until they are used.
    ///
    /// As in the original, the zero convolutions and the last layers of the motion modules and of the face locator
    /// start at zero.
    pub fn init(&self, rng: &Rng, device: &Device) -> Hallo {
        let init = &mut Init::new(rng, "face", device);
        Hallo {
            reference_unet: self.reference.init(&rng.fork("reference"), device),
            denoising_unet: self
                .denoiser
                .init_with(rng, device, |init, stage| HalloStage::new(init, stage, &self.layers)),
            face_locator: Block::probe(self.locator.init(init)),
            imageproj: Block::probe(self.image.init(init)),
            audioproj: Block::probe(self.audio.init(rng, device)),
            config: self.clone(),
        }
    }
}

impl Hallo {
    /// Patterns for what stage 2 trains. They include the [unreachable](Self::unreachable) modules.
    pub const TRAINABLE: [&str; 3] = ["audioproj", "audio_modules", "motion_modules"];

    /// The architecture.
    pub fn config(&self) -> &HalloConfig {
        &self.config
    }

    /// The paths of the denoiser's modules that never run: the motion modules of the blocks without attention.
    pub fn unreachable(&self) -> Vec<String> {
        let (unet, mut paths) = (&self.denoising_unet, Vec::new());
        for (name, stages) in [("down_blocks", &unet.down_blocks), ("up_blocks", &unet.up_blocks)] {
            for (index, stage) in stages.iter().enumerate() {
                if stage.inner().skips_motion() {
                    paths.push(format!("denoising_unet.{name}.{index}.motion_modules"));
                }
            }
        }
        paths
    }

    /// `noisy_latents` `[B, C, F, H, W]` and `B` timesteps to the prediction, of the same shape.
    pub fn forward(
        &self,
        noisy_latents: Tensor<5>,
        timesteps: &[f32],
        conditions: &HalloConditions,
    ) -> Result<Tensor<5>, InputError> {
        let [clips, _, frames, ..] = noisy_latents.dims();
        conditions.check(&self.config, "noisy_latents", noisy_latents.dims())?;
        check_shape("timesteps", [timesteps.len()], [clips])?;

        let face_tokens = self.imageproj.call(conditions.face_emb.clone(), ImageProjection::forward);
        let mut bank = Bank::default();
        if conditions.has_image {
            let images = conditions.ref_image_latents.clone();
            let context = take_rows(face_tokens.clone(), conditions.owners(clips, images.dims()[0] / clips));
            bank = Bank::of(&self.reference_unet, images, context)?;
        }
        let audio = if conditions.has_audio {
            self.audioproj.call(conditions.audio_emb.clone(), AudioProjection::project).flatten(0, 1)
        } else {
            Tensor::zeros(
                [clips * frames, self.config.audio.tokens, self.config.audio.width],
                &noisy_latents.device(),
            )
        };
        let face = self.face_locator.call((conditions.face_region.clone(), frames), FaceLocator::forward);
        let animation = Animation {
            bank,
            audio,
            masks: conditions.masks.clone(),
            scales: conditions.motion_scale,
            reference_clips: conditions.owners(clips, frames).collect(),
        };
        let (prediction, _) = self.denoising_unet.run(
            fold(noisy_latents),
            Some(face),
            timesteps,
            face_tokens.into(),
            animation,
        )?;
        Ok(unfold(prediction, frames))
    }

    /// The training loss on clean `latents` `[B, C, F, H, W]`, at a uniform timestep for each clip.
    pub fn loss(
        &self,
        latents: Tensor<5>,
        conditions: &HalloConditions,
        rng: &mut Rng,
    ) -> Result<Tensor<1>, InputError> {
        let timesteps = self.config.schedule.draw(latents.dims()[0], rng);
        self.loss_at(latents, &timesteps, conditions, rng)
    }

    /// The loss on `[B, C, F, H, W]` at `B` given timesteps: each clip's mean squared error of the velocity, times its weight
    /// `min(SNR + 1, 5) / (SNR + 1)`, averaged over the clips.
    ///
    /// The original multiplies the mean error by the mean weight. That is the same for one clip, but with more it
    /// depends on how they are split among ranks.
    pub fn loss_at(
        &self,
        latents: Tensor<5>,
        timesteps: &[usize],
        conditions: &HalloConditions,
        rng: &mut Rng,
    ) -> Result<Tensor<1>, InputError> {
        let (shape @ [clips, channels, ..], device, schedule) =
            (latents.dims(), latents.device(), &self.config.schedule);
        conditions.check(&self.config, "latents", shape)?;
        let noise = rng.normal(&shape, 1.0, &device).into_ranked::<5>()
            + rng.normal(&[clips, channels, 1, 1, 1], NOISE_OFFSET, &device).into_ranked::<5>();
        let latents = widened(latents);
        let (dtype, noise) = (latents.dtype(), cast(noise, latents.dtype()));
        let noisy = schedule.add_noise(latents.clone(), noise.clone(), timesteps)?;
        let times: Vec<_> = timesteps.iter().map(|&timestep| timestep as f32).collect();
        let error = cast(self.forward(noisy, &times, conditions)?, dtype)
            - schedule.target(latents, noise, timesteps)?;

        let weights = timesteps.iter().map(|&timestep| schedule.min_snr_weight(timestep, SNR_CAP)).collect();
        let weights =
            Tensor::from_data(TensorData::new::<f64, _>(weights, [clips, 1, 1, 1, 1]), (&device, dtype));
        Ok((error.square() * weights).mean())
    }
}
