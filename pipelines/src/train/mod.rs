//! A fine-tune: its settings, and how it is set up.

mod learning;
mod output;
mod run;
mod saving;
mod selection;
mod settings;

use std::f64::consts::PI;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use burn::tensor::Device;
use gradzoo_conformance::Report;
use gradzoo_lora::Dialect;
use gradzoo_ops::files::FileError;
use gradzoo_ops::{Precision, Rng, devices, params};
use gradzoo_training::{AdamW, StepConfig, TrainError, Transport};

pub use selection::Selection;

use crate::data::Catalogue;
use crate::error::{refuse, within};
use crate::{Data, ModelSource, Pipeline, PipelineError};
use output::Output;
use run::Run;
use settings::{Derived, Settings};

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
    /// The devices. The default is [those of `GRADZOO_DEVICE`](devices::from_env).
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

/// What a run has to tell while it goes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are what their names say")]
pub enum Event<'a> {
    /// Something that the user should know.
    Note(&'a str),
    /// The data is being read.
    #[non_exhaustive]
    Reading { done: usize, of: usize },
    /// A step has been taken.
    #[non_exhaustive]
    Step { done: u64, of: u64, loss: f64, learning_rate: f64 },
    /// The monitor has found nothing wrong.
    Checked(&'a Report),
    /// A checkpoint has been written.
    Saved(&'a Path),
}

/// How a run ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Ending {
    /// It took all of its steps, and the result is in the output folder.
    Finished,
    /// It was interrupted after this step, and can be resumed.
    Interrupted(u64),
    /// The monitor stopped it, with this report, after a checkpoint and without a result. Only the first process of several has one.
    NotTraining(Option<Report>),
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

    /// Runs it, and tells `tell` how it goes. With several processes, only the first tells and writes anything.
    pub fn run(&self, tell: &(dyn Fn(Event<'_>) + Sync)) -> Result<Ending, PipelineError> {
        let leads = self.transport.process() == 0;
        let tell = &|event: Event<'_>| {
            if leads {
                tell(event)
            }
        };
        let devices = if self.devices.is_empty() {
            devices::from_env().map_err(TrainError::from)?
        } else {
            self.devices.clone()
        };
        let ranks = self.ranks.or(self.transport.processes()).unwrap_or(devices.len());
        self.validate(ranks)?;
        let catalogue = Catalogue::of(&self.data, &self.output, tell)?;
        self.transport.notes().iter().for_each(|note| tell(Event::Note(note)));
        let output = leads.then(|| Output::open(&self.output)).transpose()?;
        let checkpoint = output::starting_point(&self.output, &self.resume);
        let check_output =
            |is_whole| output::check_is_free(&self.output, checkpoint.as_deref(), &self.inputs(), is_whole);
        check_output(false)?;
        if self.resume == Resume::Latest && checkpoint.is_none() {
            tell(Event::Note("there is no checkpoint to resume from, so the run starts at the beginning"));
        }

        let device = self.transport.share(&devices)[0].clone().without_autodiff().autodiff();
        let pipeline = Pipeline::load(&self.model, &device)?;
        pipeline.notes().iter().for_each(|note| tell(Event::Note(note)));
        let prepared =
            self.selection.apply(pipeline, self.data.is_clip, self.recompute, &Rng::new(self.seed))?;
        let pipeline = &prepared.pipeline;
        check_output(prepared.is_whole)?;
        self.check_captions(pipeline, &catalogue, tell)?;
        let tokens = settings::hash_of_tokens(pipeline, &catalogue)?;
        let on_device = if self.transport.processes().is_some() { 1 } else { ranks.div_ceil(devices.len()) };
        check_optimizer_fits(pipeline, on_device)?;
        let rows = (self.batch_size * on_device) as f64 / if self.recompute { 8.0 } else { 2.0 };
        let size = pipeline.size("resolution", self.data.size, rows)?;
        let data = catalogue.read(&pipeline.vae, size, &device, tell)?;
        pipeline.size("resolution", Some(size), rows * data.frames as f64)?;

        let per_step = (ranks * self.accumulation * self.batch_size) as u64;
        let epochs = self.epochs.unwrap_or(if self.data.is_clip { 500 } else { 100 });
        let steps = self.steps.unwrap_or((epochs * data.len() as u64).div_ceil(per_step));
        let learning_rate =
            self.learning_rate.unwrap_or(prepared.kind(self.data.is_clip).default_learning_rate());
        let settings =
            Settings::of(self, pipeline, &Derived { learning_rate, ranks, size, data: &data, tokens });
        if let Some(checkpoint) = &checkpoint {
            settings.check(checkpoint)?;
        }

        let mut config = StepConfig::new()
            .optimizer(self.optimizer)
            .precision(self.precision)
            .seed(self.seed)
            .finite_loss_only();
        if self.clip_norm > 0.0 {
            config = config.clip_norm(self.clip_norm);
        }
        Run { tune: self, data, config, learning_rate, steps, ranks, settings, checkpoint, tell }
            .go(prepared, &devices, output)
    }

    /// The files and folders that the model comes from.
    fn inputs(&self) -> Vec<&Path> {
        self.model.paths().into_iter().chain(self.selection.adapters.as_deref()).collect()
    }

    fn validate(&self, ranks: usize) -> Result<(), PipelineError> {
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

    fn check_captions(
        &self,
        pipeline: &Pipeline,
        catalogue: &Catalogue,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<(), PipelineError> {
        let (tokenizer, room, mut long) =
            (&pipeline.tokenizers[0], pipeline.positions().saturating_sub(2), Vec::new());
        for (caption, file) in &catalogue.captions {
            let ids = tokenizer.words(caption)?;
            if ids.len() > room {
                long.push(file);
            }
            if let Some((token, _)) = &self.selection.token
                && !ids.iter().take(room).any(|&id| id + 1 == tokenizer.size())
            {
                return Err(FileError::malformed(
                    file,
                    format!("`{token}` among the first {room} tokens"),
                    format!("`{caption:.200}`"),
                )
                .into());
            }
        }
        if let Some(first) = long.first() {
            tell(Event::Note(&format!(
                "captions that are cut to {room} tokens: {}, first {}",
                long.len(),
                first.display()
            )));
        }
        Ok(())
    }

    /// The share of the highest learning rate that a step has, counted from 0. It is that of diffusers' schedulers.
    fn share(&self, step: u64, steps: u64) -> f64 {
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

/// Each of the `ranks` on a device has a gradient and two moments for every trainable weight.
fn check_optimizer_fits(pipeline: &Pipeline, ranks: usize) -> Result<(), PipelineError> {
    let trainable = params::values(&pipeline.model).into_iter().filter(|(_, value)| value.is_trainable());
    let values: usize = trainable.map(|(_, value)| value.shape().iter().product::<usize>()).sum();
    let (needed, free) = (12.0 * (values * ranks) as f64, devices::memory(&pipeline.device));
    if needed > free {
        let expected =
            format!("weights whose gradients and moments fit in {:.1} GB of free memory", free / 1e9);
        return refuse("train", expected, format!("{values}, which need {:.1} GB", needed / 1e9));
    }
    Ok(())
}
