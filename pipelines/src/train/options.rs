//! The options of a fine-tune.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use burn::tensor::Device;
use gradzoo_lora::Dialect;
use gradzoo_ops::Precision;
use gradzoo_training::{AdamW, Prodigy, Transport};

use super::{Decay, Prior, Selection, Validation};
use crate::error::{refuse, within};
use crate::{Data, LossOptions, ModelSource, PipelineError};

/// A fine-tune. The defaults are those of diffusers' scripts, but for a batch of one and no warm-up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FineTune {
    /// The model to start from.
    pub model: ModelSource,
    /// What it learns.
    pub data: Data,
    /// What of it trains.
    pub selection: Selection,
    /// The folder for the checkpoints and the result.
    pub output: PathBuf,
    /// How adapters are saved.
    pub dialects: Vec<Dialect>,
    /// Whether the result of adapters or a token also has the whole model, with those merged into it.
    pub saves_pipeline: bool,
    /// Prior preservation.
    pub prior: Option<Prior>,
    /// Pictures and a loss on fixed samples, during the run.
    pub validation: Option<Validation>,
    /// The folder for TensorBoard's logs, within the output folder unless it is absolute. The default is `logs`.
    pub tensorboard: Option<PathBuf>,
    /// How the samples are noised and weighted.
    pub loss: LossOptions,
    /// The share of their inputs that the adapters miss.
    pub lora_dropout: f64,
    /// Whether the result is an exponential moving average of the weights.
    pub ema: bool,
    /// The number of optimizer steps.
    pub steps: Option<u64>,
    /// Without `steps`, the number of epochs, each rounded up to whole steps. The default is 100, or for a clip 500.
    /// A token alone takes 5,000 steps.
    pub epochs: Option<u64>,
    /// The samples of a micro-batch.
    pub batch_size: usize,
    /// The micro-batches of each rank in a step.
    pub accumulation: usize,
    /// The highest learning rate. The default is 1e-4 for adapters, 5e-4 for a token alone, 3e-5 for a clip, and
    /// otherwise 1e-5. With Prodigy it is 1.
    pub learning_rate: Option<f64>,
    /// Whether that is multiplied by the samples in a step.
    pub scales_rate: bool,
    /// That of the text encoders. The default is 5e-6 for their adapters beside those of SDXL's UNet, and otherwise the UNet's.
    pub text_encoder_rate: Option<f64>,
    /// Their weight decay. The default is the optimizer's.
    pub text_encoder_decay: Option<f32>,
    /// The steps in which it rises from zero.
    pub warm_up: u64,
    /// How it falls afterwards.
    pub decay: Decay,
    /// The number of falls in [`Decay::CosineWithRestarts`].
    pub cycles: u64,
    /// The exponent of [`Decay::Polynomial`].
    pub power: f64,
    /// The optimizer's settings.
    pub optimizer: AdamW,
    /// Prodigy in the place of AdamW. It takes the betas, the epsilon and the weight decay of `optimizer`.
    pub prodigy: Option<Prodigy>,
    /// The most that the gradient's norm may be. Zero means no limit.
    pub clip_norm: f64,
    /// Whether blocks are recomputed in the backward pass, to save memory.
    pub recompute: bool,
    /// The mixed precision.
    pub precision: Precision,
    /// That of the adapters, the order of the data and the noise.
    pub seed: u64,
    /// The steps between checkpoints. There is also one at the end, unless this is zero.
    pub checkpoint_every: u64,
    /// The longest time without a checkpoint, by default 15 minutes. The next checkpoint replaces one that was
    /// written only for this.
    pub checkpoint_interval: Option<Duration>,
    /// How many checkpoints are kept. The default is all.
    pub checkpoints_kept: Option<usize>,
    /// Where the run starts.
    pub resume: Resume,
    /// The devices. The default is [those of `GRADZOO_DEVICE`](gradzoo_ops::devices::from_env).
    pub devices: Vec<Device>,
    /// The number of ranks. The default is one for each process or device.
    pub ranks: Option<usize>,
    /// How they reach each other.
    pub transport: Transport,
    /// Once it is set, the run saves a checkpoint after the step that it is in, and ends.
    pub interrupt: Arc<AtomicBool>,
}

/// Where a run starts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resume {
    /// At the beginning.
    No,
    /// At the latest checkpoint in the output folder, or without one at the beginning.
    Latest,
    /// At this checkpoint.
    From(PathBuf),
}

impl FineTune {
    /// A run with the defaults.
    pub fn new(model: ModelSource, data: Data, output: impl Into<PathBuf>) -> Self {
        Self {
            model,
            data,
            selection: Selection::default(),
            output: output.into(),
            dialects: vec![Dialect::Diffusers],
            saves_pipeline: false,
            prior: None,
            validation: None,
            tensorboard: Some("logs".into()),
            loss: LossOptions::default(),
            lora_dropout: 0.0,
            ema: false,
            steps: None,
            epochs: None,
            batch_size: 1,
            accumulation: 1,
            learning_rate: None,
            scales_rate: false,
            text_encoder_rate: None,
            text_encoder_decay: None,
            warm_up: 0,
            decay: Decay::Constant,
            cycles: 1,
            power: 1.0,
            optimizer: AdamW::new(),
            prodigy: None,
            clip_norm: 1.0,
            recompute: false,
            precision: Precision::F32,
            seed: 0,
            checkpoint_every: 500,
            checkpoint_interval: Some(Duration::from_secs(15 * 60)),
            checkpoints_kept: None,
            resume: Resume::No,
            devices: Vec::new(),
            ranks: None,
            transport: Transport::threads(Transport::TIMEOUT),
            interrupt: Arc::default(),
        }
    }

    pub(super) fn validate(&self, ranks: usize) -> Result<(), PipelineError> {
        within("ranks", ranks, 1..=self.transport.processes().unwrap_or(64))?;
        within("train_batch_size", self.batch_size, 1..=4096)?;
        within("gradient_accumulation_steps", self.accumulation, 1..=4096)?;
        within("max_train_steps", self.steps.unwrap_or(1), 1..=1_000_000_000)?;
        within("num_train_epochs", self.epochs.unwrap_or(1), 1..=1_000_000)?;
        within("learning_rate", self.learning_rate.unwrap_or(0.0), 0.0..=1000.0)?;
        within("max_grad_norm", self.clip_norm, 0.0..=1e9)?;
        within("checkpoints_total_limit", self.checkpoints_kept.unwrap_or(1), 1..=1_000_000)?;
        within("text_encoder_lr", self.text_encoder_rate.unwrap_or(0.0), 0.0..=1000.0)?;
        within("lr_num_cycles", self.cycles, 1..=1_000_000_000)?;
        within("lr_power", self.power, 0.0..=1000.0)?;
        within("snr_gamma", self.loss.snr_gamma.unwrap_or(1.0), 0.001..=1e9)?;
        within("noise_offset", self.loss.noise_offset, 0.0..=1000.0)?;
        within("input_perturbation", self.loss.input_perturbation, 0.0..=1000.0)?;
        within("lora_dropout", self.lora_dropout, 0.0..=0.99)?;
        if self.selection.token.is_some() && self.data.caption_dropout > 0.99 {
            let expected = "at most 0.99, since a new token learns only from its captions";
            return refuse("proportion_empty_prompts", expected, self.data.caption_dropout);
        }
        self.data.validate()?;
        if let Some(prior) = &self.prior {
            prior.validate(&self.data)?;
        }
        if let Some(validation) = &self.validation {
            validation.validate(&self.data)?;
        }
        if self.dialects.is_empty() { refuse("lora_format", "at least one", "none") } else { Ok(()) }
    }
}
