//! The families whose model is a [`StableDiffusion`]. Each is one record.

use burn::tensor::{Device, Tensor};
use gradzoo_conformance::{Adapters, BatchRequest, Exemption, Verdict};
use gradzoo_models::{
    InputError, LossOptions, ModelFolder, NoiseSchedule, Prompt, StableDiffusion, StableDiffusionConfig,
    UnetConfig,
};
use gradzoo_ops::Rng;
use gradzoo_ops::files::FileError;
use gradzoo_training::{LossError, Objective};
use serde_json::Value;

use crate::family::{BatchShape, Family, Fit, MIDDLING, Preset, Targets};
use crate::random_prompt::random_prompt;

/// A family of text encoders and a UNet.
#[derive(Debug)]
pub struct Diffusion {
    pub(crate) name: &'static str,
    pub(crate) real: fn() -> StableDiffusionConfig,
    pub(crate) tiny: fn() -> StableDiffusionConfig,
    pub(crate) fit: fn(&UnetConfig) -> Fit,
    /// Whether its UNet is inflated. It then turns an image model into one of its own.
    pub(crate) is_video: bool,
    pub(crate) trainable: &'static [&'static str],
    /// The share of the timesteps, from the cleanest on, that it is made for.
    pub(crate) timestep_share: f64,
    /// Whether some of its published models predict the noise, and others the velocity.
    pub(crate) prediction_varies: bool,
    /// What its pipeline in diffusers makes of a schedule before it samples.
    pub(crate) for_sampling: fn(&NoiseSchedule) -> NoiseSchedule,
    pub(crate) time_ids: fn(&Framing, Guidance) -> Vec<f32>,
    /// What diffusers' `model_index.json` says beside the components that all families have.
    pub(crate) model_index: fn() -> Value,
}

/// Clips and what they show. An image is a clip of one frame.
#[derive(Clone, Debug)]
pub struct PromptedClips {
    /// `[B, C, F, H, W]`, without noise.
    pub latents: Tensor<5>,
    /// For all `B` of them.
    pub prompt: Prompt,
    /// How they are noised and weighted.
    pub options: LossOptions,
    /// The share of their inputs that the adapters miss.
    pub lora_dropout: f64,
    /// What the loss is multiplied by.
    pub factor: f64,
}

impl PromptedClips {
    /// For the plain loss.
    pub fn new(latents: Tensor<5>, prompt: Prompt) -> Self {
        Self { latents, prompt, options: LossOptions::default(), lora_dropout: 0.0, factor: 1.0 }
    }

    /// The `subjects` and some `class` images as two micro-batches whose mean is DreamBooth's loss: that of the
    /// subjects, plus `weight` times that of the class. The class gets no min-SNR weighting, as in diffusers.
    pub fn with_prior(mut subjects: Self, mut class: Self, weight: f64) -> [Self; 2] {
        (subjects.factor, class.factor) = (2.0, 2.0 * weight);
        class.options.snr_gamma = None;
        [subjects, class]
    }
}

/// How an image was cut to its size. Each pair is in pixels, the vertical one first.
#[derive(Clone, Copy, Debug)]
pub struct Framing {
    /// Its size as it came.
    pub original: [f32; 2],
    /// Where the crop begins.
    pub crop: [f32; 2],
    /// Its size now.
    pub target: [f32; 2],
}

/// What a prompt is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guidance {
    /// It says what the image shows.
    Toward,
    /// It is the negative prompt.
    Away,
}

impl Diffusion {
    /// Whether its samples are clips.
    pub fn is_video(&self) -> bool {
        self.is_video
    }

    /// The share of the timesteps, from the cleanest on, that it is made for. Its loss draws from those.
    pub fn timestep_share(&self) -> f64 {
        self.timestep_share
    }

    /// The number of those timesteps in this `model`.
    pub fn timesteps(&self, model: &StableDiffusion) -> usize {
        (self.timestep_share * model.schedule().timesteps() as f64).ceil() as usize
    }

    /// Whether some of its published models predict the noise and others the velocity, so that a model must say which.
    pub fn prediction_varies(&self) -> bool {
        self.prediction_varies
    }

    /// The `schedule` as the family's pipeline in diffusers samples with it.
    pub fn for_sampling(&self, schedule: &NoiseSchedule) -> NoiseSchedule {
        (self.for_sampling)(schedule)
    }

    /// A sample's [time ids](gradzoo_models::Context::with_added), of which some families have none.
    pub fn time_ids(&self, framing: &Framing, guidance: Guidance) -> Vec<f32> {
        (self.time_ids)(framing, guidance)
    }

    /// The entries of diffusers' `model_index.json` that differ by family, with the published model's values.
    pub fn model_index(&self) -> Value {
        (self.model_index)()
    }

    /// Settles what a folder's configs leave open.
    fn settle(&self, config: StableDiffusionConfig) -> StableDiffusionConfig {
        config.preferring_time_ids((self.tiny)().unet().time_ids())
    }

    fn inflates(&self, unet: &UnetConfig) -> bool {
        self.is_video && !unet.is_inflated()
    }
}

impl Objective<StableDiffusion> for Diffusion {
    type Batch = PromptedClips;

    fn loss(
        &self,
        model: &StableDiffusion,
        clips: &PromptedClips,
        rng: &mut Rng,
    ) -> Result<Tensor<1>, LossError> {
        let end = self.timesteps(model);
        let timesteps: Vec<_> = (0..clips.latents.dims()[0]).map(|_| rng.below(end)).collect();
        let thinned = (clips.lora_dropout > 0.0)
            .then(|| gradzoo_lora::with_dropout(model, clips.lora_dropout, rng.fork("LoRA dropout")));
        let model = thinned.as_ref().unwrap_or(model);
        let loss =
            model.video_loss_at(clips.latents.clone(), &timesteps, &clips.prompt, clips.options, rng)?;
        Ok(loss * clips.factor)
    }

    fn draws_from_burn(&self) -> bool {
        false
    }
}

impl Family for Diffusion {
    type Config = StableDiffusionConfig;
    type Model = StableDiffusion;

    fn name(&self) -> &'static str {
        self.name
    }

    fn fit(&self, folder: &ModelFolder) -> Result<Fit, FileError> {
        let config = StableDiffusionConfig::from_folder(folder)?;
        Ok(match (self.fit)(config.unet()) {
            Fit::Foreign if (self.fit)(self.settle(config).unet()) == Fit::Own => Fit::Convertible,
            fit => fit,
        })
    }

    fn preset(&self, preset: Preset) -> StableDiffusionConfig {
        match preset {
            Preset::Real => (self.real)(),
            Preset::Tiny => (self.tiny)(),
        }
    }

    fn config(&self, folder: &ModelFolder) -> Result<StableDiffusionConfig, FileError> {
        let config = self.settle(StableDiffusionConfig::from_folder(folder)?);
        if self.inflates(config.unet()) { config.inflated() } else { Ok(config) }
    }

    fn without_text_encoders(&self, config: StableDiffusionConfig) -> StableDiffusionConfig {
        config.without_text_encoders()
    }

    fn denoiser<'a>(&self, config: &'a StableDiffusionConfig) -> &'a UnetConfig {
        config.unet()
    }

    fn activations(&self, config: &StableDiffusionConfig, side: usize, frames: usize) -> f64 {
        config.activations(side, frames)
    }

    fn most_frames(&self, _: &StableDiffusionConfig) -> usize {
        if self.is_video { usize::MAX } else { 1 }
    }

    fn init(&self, config: &StableDiffusionConfig, rng: &Rng, device: &Device) -> StableDiffusion {
        config.init(rng, device)
    }

    fn load(&self, folder: &ModelFolder, rng: &Rng, device: &Device) -> Result<StableDiffusion, FileError> {
        let model = self.settle(StableDiffusionConfig::from_folder(folder)?).load(folder, device)?;
        if self.inflates(model.unet().config()) { model.inflate(rng) } else { Ok(model) }
    }

    fn settings(&self) -> &'static [Adapters] {
        &[Adapters::Off, Adapters::Unet, Adapters::Text, Adapters::Both, Adapters::Token]
    }

    fn trainable(&self) -> &'static [&'static str] {
        self.trainable
    }

    fn beside_adapters(&self) -> &'static [&'static str] {
        &[]
    }

    fn lora_targets(&self, model: &StableDiffusion) -> Vec<Targets> {
        let mut targets = vec![Targets::in_unet("unet")];
        for encoder in model.text_encoders() {
            let layers = &["q_proj", "k_proj", "v_proj", "out_proj"];
            targets.push(Targets { component: encoder.config().component(), layers });
        }
        targets
    }

    fn with_new_token(&self, mut model: StableDiffusion) -> Result<StableDiffusion, InputError> {
        const VECTORS: usize = 2;
        for index in 0..model.text_encoders().len() {
            let rows = model.text_encoders()[index].token_like(&[0], VECTORS)?;
            model = model.add_tokens(index, rows)?;
        }
        Ok(model)
    }

    fn exemptions(&self, model: &StableDiffusion) -> Vec<Exemption> {
        let reason = "SDXL takes the first encoder's states from before its last layers and final norm";
        let mut exemptions = vec![Exemption::new(Verdict::Frozen, model.unreachable(), reason)];
        if !model.text_encoders().is_empty() {
            let reason = "a key bias adds the same to every score of a softmax";
            exemptions.push(Exemption::new(Verdict::Inert, ["k_proj.bias"], reason));
        }
        exemptions
    }

    fn random_batch(
        &self,
        model: &StableDiffusion,
        shape: BatchShape,
        request: &mut BatchRequest,
    ) -> PromptedClips {
        PromptedClips::new(request.normal(shape.latents), random_prompt(model, shape, request))
    }

    fn predict(&self, model: &StableDiffusion, clips: &PromptedClips) -> Result<Tensor<5>, InputError> {
        let timesteps = vec![MIDDLING; clips.latents.dims()[0]];
        model.unet().forward_video(clips.latents.clone(), &timesteps, model.encode(&clips.prompt)?)
    }
}
