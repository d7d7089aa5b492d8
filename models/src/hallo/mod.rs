//! Hallo's second stage: a portrait, animated by speech.

mod audio;
mod audio_projection;
mod conditions;
mod config;
mod denoiser;
mod denoiser_config;
mod face;
mod files;
mod guided;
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
pub use guided::GuidedHallo;
use reference::Bank;

use crate::input::check_shape;
use crate::layers::{Init, fold, take_rows, unfold};
use crate::{InputError, Unet};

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

/// What the other four components make of the conditions. It does not depend on the timestep.
#[derive(Clone)]
struct Encoded {
    /// `[B, L, D]`.
    face_tokens: Tensor<3>,
    /// `[B * F, C', H, W]`.
    region: Option<Tensor<4>>,
    animation: Animation,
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
    /// In its loss, the deviation of the noise that all frames and pixels of a clip's channel share.
    pub const NOISE_OFFSET: f64 = 0.05;
    /// Where its loss caps the signal-to-noise ratio.
    pub const SNR_CAP: f64 = 5.0;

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
        let (mut bank, per_clip) = (Bank::default(), conditions.ref_image_latents.dims()[0] / clips);
        if conditions.has_image {
            let context = take_rows(face_tokens.clone(), conditions.owners(clips, per_clip));
            bank = Bank::of(&self.reference_unet, conditions.ref_image_latents.clone(), context)?;
        }
        let animation = Animation {
            bank,
            audio: self.audio_tokens(conditions),
            masks: conditions.masks.clone(),
            scales: conditions.motion_scale,
            reference_rows: conditions.owners(clips, frames).map(|clip| clip * per_clip).collect(),
            motion_rows: (0..clips * per_clip).filter(|row| row % per_clip > 0).collect(),
        };
        let region = Some(self.region_features(conditions, frames));
        self.denoise(noisy_latents, timesteps, Encoded { face_tokens, region, animation })
    }

    /// `[B * F, L, D]`.
    fn audio_tokens(&self, conditions: &HalloConditions) -> Tensor<3> {
        let features = conditions.audio_emb.clone();
        if conditions.has_audio {
            return self.audioproj.call(features, AudioProjection::project).flatten(0, 1);
        }
        let [clips, frames, ..] = features.dims();
        Tensor::zeros([clips * frames, self.config.audio.tokens, self.config.audio.width], &features.device())
    }

    /// `[B * F, C', H, W]`.
    fn region_features(&self, conditions: &HalloConditions, frames: usize) -> Tensor<4> {
        self.face_locator.call((conditions.face_region.clone(), frames), FaceLocator::forward)
    }

    /// `[B, C, F, H, W]` to the same.
    fn denoise(
        &self,
        latents: Tensor<5>,
        timesteps: &[f32],
        encoded: Encoded,
    ) -> Result<Tensor<5>, InputError> {
        let (frames, Encoded { face_tokens, region, animation }) = (latents.dims()[2], encoded);
        let (prediction, _) =
            self.denoising_unet.run(fold(latents), region, timesteps, face_tokens.into(), animation)?;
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
            + rng.normal(&[clips, channels, 1, 1, 1], Self::NOISE_OFFSET as f32, &device).into_ranked::<5>();
        let latents = widened(latents);
        let (dtype, noise) = (latents.dtype(), cast(noise, latents.dtype()));
        let noisy = schedule.add_noise(latents.clone(), noise.clone(), timesteps)?;
        let times: Vec<_> = timesteps.iter().map(|&timestep| timestep as f32).collect();
        let error = cast(self.forward(noisy, &times, conditions)?, dtype)
            - schedule.target(latents, noise, timesteps)?;

        let weights =
            timesteps.iter().map(|&timestep| schedule.min_snr_weight(timestep, Self::SNR_CAP)).collect();
        let weights =
            Tensor::from_data(TensorData::new::<f64, _>(weights, [clips, 1, 1, 1, 1]), (&device, dtype));
        Ok((error.square() * weights).mean())
    }
}
