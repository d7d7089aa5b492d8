//! The options of a fine-tune.

use std::f64::consts::PI;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use burn::tensor::Device;
use gradzoo_lora::Dialect;
use gradzoo_ops::Precision;
use gradzoo_training::{AdamW, Transport};

use super::Selection;
use crate::error::{refuse, within};
use crate::{Data, ModelSource, PipelineError};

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
    /// The number of optimizer steps.
    pub steps: Option<u64>,
    /// Without `steps`, the number of passes over the data. The default is 100, or for a clip 500.
    pub epochs: Option<u64>,
    /// The samples of a micro-batch.
    pub batch_size: usize,
    /// The micro-batches of each rank in a step.
    pub accumulation: usize,
    /// The highest learning rate. The default is 1e-4 for adapters, 5e-4 for a token alone, 3e-5 for a clip, and
    /// otherwise 1e-5.
    pub learning_rate: Option<f64>,
    /// The steps in which it rises from zero.
    pub warm_up: u64,
    /// How it falls afterwards.
    pub decay: Decay,
    /// The optimizer's settings.
    pub optimizer: AdamW,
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

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decay {
    /// Not at all.
    Constant,
    /// In a straight line to zero.
    Linear,
    /// In half a wave to zero.
    Cosine,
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
            steps: None,
            epochs: None,
            batch_size: 1,
            accumulation: 1,
            learning_rate: None,
            warm_up: 0,
            decay: Decay::Constant,
            optimizer: AdamW::new(),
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
        if self.dialects.is_empty() { refuse("lora_format", "at least one", "none") } else { Ok(()) }
    }

    /// The share of the highest learning rate that a step has, counted from 0. It is that of diffusers' schedulers.
    pub(super) fn share(&self, step: u64, steps: u64) -> f64 {
        let Some(after) = step.checked_sub(self.warm_up) else {
            return step as f64 / self.warm_up as f64;
        };
        let gone = after as f64 / steps.saturating_sub(self.warm_up).max(1) as f64;
        match self.decay {
            Decay::Constant => 1.0,
            Decay::Linear => 1.0 - gone,
            Decay::Cosine => 0.5 + 0.5 * (PI * gone).cos(),
        }
    }
}
