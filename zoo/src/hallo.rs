//! Hallo as a subject.

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use gradzoo_conformance::{Adapters, BatchRequest, Recipe, Subject};
use gradzoo_models::{Hallo, HalloConditions, HalloConfig};
use gradzoo_ops::{AnyTensor, Rng};
use gradzoo_training::{LossError, Objective};

use crate::ZooError;
use crate::faults::Flaw;
use crate::recipes::{Adapted, UNET_TARGETS, training};
use crate::source::{FRAMES, Size, Source};

const NO_AUDIO: &str = "the audio is dropped";
const NO_IMAGE: &str = "the reference image is dropped";
/// A clip without its reference image gets this many motion frames, more than any other here.
const MOST_MOTION_FRAMES: usize = 4;

pub(crate) struct HalloSubject {
    model: Hallo,
    pub(crate) size: Size,
    random_weights: bool,
    adapters: [Adapted; 1],
    flaws: &'static [Flaw],
}

pub(crate) struct Clips {
    latents: Tensor<5>,
    timesteps: Vec<usize>,
    conditions: HalloConditions,
}

impl HalloSubject {
    pub(crate) fn new(source: &Source, flaws: &'static [Flaw]) -> Result<Self, ZooError> {
        let config =
            source.folder.as_ref().map_or_else(|| Ok(HalloConfig::tiny()), HalloConfig::from_folder)?;
        let lazy = config.init(&Rng::new(source.seed), &source.device);
        let frames = config.max_frames().saturating_sub(MOST_MOTION_FRAMES).clamp(1, FRAMES);
        Ok(Self {
            size: source.size(config.denoiser(), frames, &lazy, &Hallo::TRAINABLE)?,
            model: source.fill(lazy, |folder| Hallo::load(folder, &source.device))?,
            random_weights: source.random_weights,
            adapters: [source.adapters("denoising_unet", UNET_TARGETS)],
            flaws,
        })
    }
}

impl Objective<Hallo> for HalloSubject {
    type Batch = Clips;

    fn loss(&self, model: &Hallo, clips: &Clips, rng: &mut Rng) -> Result<Tensor<1>, LossError> {
        Ok(model.loss_at(clips.latents.clone(), &clips.timesteps, &clips.conditions, rng)?)
    }

    fn draws_from_burn(&self) -> bool {
        false
    }
}

impl Subject for HalloSubject {
    type Model = Hallo;

    fn model(&self, _: &Device) -> Hallo {
        self.model.clone().train()
    }

    fn recipe(&self, adapters: Adapters) -> Result<Recipe, String> {
        // On zero tokens a branch's attention returns its last bias, whatever its queries and other weights are.
        let (adapters, trained, silent): (&[Adapted], &[&str], &[&str]) = match adapters {
            Adapters::Off => (
                &[],
                &Hallo::TRAINABLE,
                &["audioproj", "audio_modules.*.norm2", "attn2_?.to_[qkv]", "attn2_?.to_out.0.weight"],
            ),
            Adapters::Unet | Adapters::On => (&self.adapters, &["audioproj"], &["audioproj", "attn2_?"]),
            Adapters::Text | Adapters::Both => return Err("the model has no text encoder".to_owned()),
            _ => return Err(format!("the model has no recipe for the adapters `{adapters:?}`")),
        };
        let mut recipe = training(adapters, trained).random_weights(self.random_weights);
        if !self.flaws.contains(&Flaw::UndeclaredUnreachable) {
            let reason = "Hallo never calls the motion modules of its blocks without attention";
            recipe = recipe.unreachable(self.model.unreachable(), reason);
        }
        if self.flaws.contains(&Flaw::UndeclaredSilence) {
            recipe = recipe.also_when(NO_AUDIO);
        } else {
            recipe = recipe.conditional(silent.iter().copied(), NO_AUDIO);
        }
        Ok(recipe.also_when(NO_IMAGE))
    }

    fn batch(&self, request: &mut BatchRequest) -> Clips {
        let (config, shape) = (self.model.config(), self.size.latents);
        let mut conditions =
            HalloConditions::random(config, shape, |shape| request.normal_of_any_rank(shape));
        if self.flaws.contains(&Flaw::NoAudio) {
            conditions = conditions.without_audio();
        }
        if self.flaws.contains(&Flaw::OriginalTiling) {
            conditions = conditions.with_original_tiling();
        }
        let conditions = match request.condition() {
            Some(NO_AUDIO) => conditions.without_audio(),
            Some(NO_IMAGE) => conditions.without_image(),
            _ => conditions,
        };
        // Only early timesteps have a weight other than 1, so the first clip always gets one.
        let all = config.schedule().timesteps();
        let timesteps =
            (0..shape[0]).map(|clip| request.rng().below(if clip == 0 { all / 10 } else { all })).collect();
        Clips { latents: request.normal(shape), timesteps, conditions }
    }

    fn output(&self, model: &Hallo, clips: &Clips, _: &mut Rng) -> Result<AnyTensor, LossError> {
        Ok(model
            .forward(clips.latents.clone(), &vec![500.0; clips.timesteps.len()], &clips.conditions)?
            .into())
    }
}
