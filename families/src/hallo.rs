//! Hallo's second stage.

use burn::tensor::{Device, Tensor};
use gradzoo_conformance::{Adapters, BatchRequest, Exemption, Verdict};
use gradzoo_models::{Hallo, HalloConditions, HalloConfig, InputError, ModelFolder, UnetConfig};
use gradzoo_ops::Rng;
use gradzoo_ops::files::FileError;
use gradzoo_training::{LossError, Objective};

use crate::family::{BatchShape, Family, Fit, MIDDLING, Preset, Targets};

const NO_AUDIO: &str = "the audio is dropped";
const NO_IMAGE: &str = "the reference image is dropped";
/// A clip without its reference image gets this many motion frames, more than any other random one.
const MOST_MOTION_FRAMES: usize = 4;
/// On zero tokens a branch's attention returns its last bias, whatever its queries and other weights are.
const SILENCED: [&str; 4] =
    ["audioproj", "audio_modules.*.norm2", "attn2_?.to_[qkv]", "attn2_?.to_out.0.{weight,lora_A,lora_B}"];

/// The family of [`Hallo`].
#[derive(Debug)]
pub struct HalloFamily;

/// Clips with their faces and their speech.
#[derive(Clone, Debug)]
pub struct HalloClips {
    /// `[B, C, F, H, W]`, without noise.
    pub latents: Tensor<5>,
    /// One for each clip.
    pub timesteps: Vec<usize>,
    /// For all `B` of them.
    pub conditions: HalloConditions,
}

impl Objective<Hallo> for HalloFamily {
    type Batch = HalloClips;

    fn loss(&self, model: &Hallo, clips: &HalloClips, rng: &mut Rng) -> Result<Tensor<1>, LossError> {
        Ok(model.loss_at(clips.latents.clone(), &clips.timesteps, &clips.conditions, rng)?)
    }

    fn draws_from_burn(&self) -> bool {
        false
    }
}

impl Family for HalloFamily {
    type Config = HalloConfig;
    type Model = Hallo;

    fn name(&self) -> &'static str {
        "hallo"
    }

    fn fit(&self, folder: &ModelFolder) -> Result<Fit, FileError> {
        let is_own = folder.component("unet").is_none() && HalloConfig::describes(folder);
        Ok(if is_own { Fit::Own } else { Fit::Foreign })
    }

    fn preset(&self, preset: Preset) -> HalloConfig {
        match preset {
            Preset::Real => HalloConfig::stage2(),
            Preset::Tiny => HalloConfig::tiny(),
        }
    }

    fn config(&self, folder: &ModelFolder) -> Result<HalloConfig, FileError> {
        HalloConfig::from_folder(folder)
    }

    fn without_text_encoders(&self, config: HalloConfig) -> HalloConfig {
        config
    }

    fn denoiser<'a>(&self, config: &'a HalloConfig) -> &'a UnetConfig {
        config.denoiser()
    }

    fn activations(&self, config: &HalloConfig, side: usize, frames: usize) -> f64 {
        config.activations(side, frames)
    }

    fn most_frames(&self, config: &HalloConfig) -> usize {
        config.max_frames().saturating_sub(MOST_MOTION_FRAMES).max(1)
    }

    fn init(&self, config: &HalloConfig, rng: &Rng, device: &Device) -> Hallo {
        config.init(rng, device)
    }

    fn load(&self, folder: &ModelFolder, _: &Rng, device: &Device) -> Result<Hallo, FileError> {
        Hallo::load(folder, device)
    }

    fn settings(&self) -> &'static [Adapters] {
        &[Adapters::Off, Adapters::Unet]
    }

    fn trainable(&self) -> &'static [&'static str] {
        &Hallo::TRAINABLE
    }

    fn beside_adapters(&self) -> &'static [&'static str] {
        &["audioproj"]
    }

    fn lora_targets(&self, _: &Hallo) -> Vec<Targets> {
        vec![Targets::in_unet("denoising_unet")]
    }

    fn with_new_token(&self, model: Hallo) -> Result<Hallo, InputError> {
        Ok(model)
    }

    fn exemptions(&self, model: &Hallo) -> Vec<Exemption> {
        let reason = "Hallo never calls the motion modules of its blocks without attention";
        vec![
            Exemption::new(Verdict::Frozen, model.unreachable(), reason),
            Exemption::new(Verdict::Conditional, SILENCED, NO_AUDIO),
            Exemption::new(Verdict::Conditional, Vec::<String>::new(), NO_IMAGE),
        ]
    }

    fn random_batch(&self, model: &Hallo, shape: BatchShape, request: &mut BatchRequest) -> HalloClips {
        let conditions =
            HalloConditions::random(model.config(), shape.latents, |shape| request.normal_of_any_rank(shape));
        let conditions = match request.condition() {
            Some(NO_AUDIO) => conditions.without_audio(),
            Some(NO_IMAGE) => conditions.without_image(),
            _ => conditions,
        };
        // Only early timesteps have a weight other than 1, so the first clip always gets one.
        let all = model.config().schedule().timesteps();
        let ends = (0..shape.latents[0]).map(|clip| if clip == 0 { all.div_ceil(10) } else { all });
        let timesteps = ends.map(|end| request.rng().below(end)).collect();
        HalloClips { latents: request.normal(shape.latents), timesteps, conditions }
    }

    fn predict(&self, model: &Hallo, clips: &HalloClips) -> Result<Tensor<5>, InputError> {
        model.forward(clips.latents.clone(), &vec![MIDDLING; clips.timesteps.len()], &clips.conditions)
    }
}
