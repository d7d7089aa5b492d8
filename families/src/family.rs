//! What a family says of itself.

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use gradzoo_conformance::{Adapters, BatchRequest, Exemption};
use gradzoo_models::{InputError, ModelFolder, UnetConfig};
use gradzoo_ops::Rng;
use gradzoo_ops::files::FileError;
use gradzoo_training::Objective;

/// A family of models. It is its own [`Objective`], so its loss is one function for all that trains it.
pub trait Family: Objective<Self::Model> + Sync + 'static {
    /// The architecture of one of its models.
    type Config;
    /// The module.
    type Model: Module + Sync;

    /// The name in a cell's id and after `--family`.
    fn name(&self) -> &'static str;

    /// Whether the configs in `folder` are this family's.
    fn fit(&self, folder: &ModelFolder) -> Result<Fit, FileError>;

    /// The architecture of a preset.
    fn preset(&self, preset: Preset) -> Self::Config;

    /// The architecture of a folder that [fits](Self::fit).
    fn config(&self, folder: &ModelFolder) -> Result<Self::Config, FileError>;

    /// The same for prompts that are already encoded.
    fn without_text_encoders(&self, config: Self::Config) -> Self::Config;

    /// The skeleton of the denoiser.
    fn denoiser<'a>(&self, config: &'a Self::Config) -> &'a UnetConfig;

    /// Roughly how many values one sample keeps for its backward pass, in all components together.
    fn activations(&self, config: &Self::Config, side: usize, frames: usize) -> f64;

    /// The most frames that a clip of any batch may have. For images that is 1.
    fn most_frames(&self, config: &Self::Config) -> usize;

    /// A model with random weights, which are not allocated until they are used.
    fn init(&self, config: &Self::Config, rng: &Rng, device: &Device) -> Self::Model;

    /// The model of a folder that [fits](Self::fit). The layers that a conversion adds are drawn from `rng`.
    fn load(&self, folder: &ModelFolder, rng: &Rng, device: &Device) -> Result<Self::Model, FileError>;

    /// Its values on the matrix's `lora` axis.
    fn settings(&self) -> &'static [Adapters];

    /// Patterns for what trains without adapters.
    fn trainable(&self) -> &'static [&'static str];

    /// Patterns for what trains beside the adapters of the denoiser.
    fn beside_adapters(&self) -> &'static [&'static str];

    /// Where new adapters go: on the denoiser, and then on each text encoder that the model has.
    fn lora_targets(&self, model: &Self::Model) -> Vec<Targets>;

    /// The same model with a new token in each text encoder, which its [random batches](Self::random_batch) then use.
    fn with_new_token(&self, model: Self::Model) -> Result<Self::Model, InputError>;

    /// All that need not train in `model`, with or without adapters, and why.
    fn exemptions(&self, model: &Self::Model) -> Vec<Exemption>;

    /// A micro-batch of random data.
    fn random_batch(&self, model: &Self::Model, shape: BatchShape, request: &mut BatchRequest)
    -> Self::Batch;

    /// What the denoiser returns for the batch's latents at a middling timestep, `[B, C, F, H, W]`.
    fn predict(&self, model: &Self::Model, batch: &Self::Batch) -> Result<Tensor<5>, InputError>;
}

/// What a folder is to a family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// One of its models.
    Own,
    /// Another family's model, of which one of its own can be made.
    Convertible,
    /// Neither.
    Foreign,
}

/// Which of a family's presets is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preset {
    /// The published model.
    Real,
    /// Its structure with a few channels.
    Tiny,
}

/// The layers of one component that get new adapters.
#[derive(Clone, Copy, Debug)]
pub struct Targets {
    /// The component's path in the model.
    pub component: &'static str,
    /// Patterns for the layers.
    pub layers: &'static [&'static str],
}

impl Targets {
    /// The attention projections of a UNet.
    pub(crate) fn in_unet(component: &'static str) -> Self {
        Self { component, layers: &["to_q", "to_k", "to_v", "to_out.0"] }
    }
}

/// The size of a random micro-batch.
#[derive(Clone, Copy, Debug)]
pub struct BatchShape {
    /// `[B, C, F, H, W]`.
    pub latents: [usize; 5],
    /// The length of a prompt for a denoiser that comes without its text encoders.
    pub context_tokens: usize,
}

/// The timestep of [`Family::predict`].
pub(crate) const MIDDLING: f32 = 500.0;
