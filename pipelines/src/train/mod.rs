//! How a fine-tune is set up.

mod batches;
mod checks;
mod learning;
mod logs;
mod migration;
mod optimizing;
mod options;
mod output;
mod prior;
mod rank;
mod run;
mod saving;
mod schedule;
mod selection;
mod settings;
mod validation;

use std::path::{Path, PathBuf};

use batches::Batches;
use burn::tensor::Device;
use gradzoo_ops::{Rng, devices};
use gradzoo_training::TrainError;
use logs::Logs;
use optimizing::Optimizing;
pub use options::{FineTune, Resume};
use output::Output;
pub use prior::Prior;
use run::Run;
pub use schedule::Decay;
use schedule::Schedule;
pub use selection::Selection;
use settings::{Derived, Settings};
pub use validation::{Interval, Validation};

use crate::data::{Catalogue, Dataset, Scope};
use crate::{Data, Ending, Event, Pipeline, PipelineError};

/// What a run has before it loads the model.
struct Outset {
    devices: Vec<Device>,
    ranks: usize,
    catalogue: Catalogue,
    /// Only in the first process.
    output: Option<Output>,
    checkpoint: Option<PathBuf>,
    /// Whether the run is [migrated](migration).
    is_early: bool,
}

impl FineTune {
    /// Runs it, and tells `tell` how it goes. With several processes, only the first tells and writes to the output folder.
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
        let scope = Scope {
            except: &Vec::from_iter(
                [&self.output]
                    .into_iter()
                    .chain(self.prior.as_ref().map(|own| &own.folder))
                    .map(PathBuf::as_path),
            ),
            token: self.selection.token.as_ref().map(|(token, _)| token.as_str()),
            split: self.validation.as_ref().map_or(0.0, |validation| validation.split),
            seed: self.seed,
        };
        let catalogue = Catalogue::of(&self.data, &scope, tell)?;
        self.transport.notes().iter().for_each(|note| tell(Event::Note(note)));
        let output = leads.then(|| Output::open(&self.output)).transpose()?;
        let checkpoint = output::starting_point(&self.output, &self.resume);
        output::check_is_free(&self.output, checkpoint.as_deref(), &self.inputs(), self.saves_pipeline)?;
        Logs::check(&self.output)?;
        if self.resume == Resume::Latest && checkpoint.is_none() {
            tell(Event::Note("there is no checkpoint to resume from, so the run starts at the beginning"));
        }
        let migrated = match &checkpoint {
            Some(checkpoint) => migration::migrated(self, checkpoint, tell)?,
            None => None,
        };
        let outset = Outset { devices, ranks, catalogue, output, checkpoint, is_early: migrated.is_some() };
        migrated.as_ref().unwrap_or(self).run_from(outset, tell)
    }

    fn run_from(&self, outset: Outset, tell: &(dyn Fn(Event<'_>) + Sync)) -> Result<Ending, PipelineError> {
        let Outset { devices, ranks, catalogue, output, checkpoint, is_early } = outset;
        let device = self.transport.share(&devices)[0].clone().without_autodiff().autodiff();
        let base = Pipeline::load_telling(&self.model, &device, tell)?;
        base.notes().iter().for_each(|note| tell(Event::Note(note)));
        let painter = self.prior.as_ref().map(|prior| (prior, base.for_inference()));
        let prepared = self.selection.apply(base, self.data.is_clip, self.recompute, &Rng::new(self.seed))?;
        let pipeline = &prepared.pipeline;
        if prepared.is_whole {
            output::check_is_free(&self.output, checkpoint.as_deref(), &self.inputs(), true)?;
        }
        self.check_adapters(&prepared)?;
        self.check_captions(pipeline, &catalogue, tell)?;
        if let Some(validation) = &self.validation {
            validation.check(pipeline)?.iter().for_each(|note| tell(Event::Note(note)));
        }
        let on_device = if self.transport.processes().is_some() { 1 } else { ranks.div_ceil(devices.len()) };
        self.check_optimizer_fits(pipeline, on_device)?;
        let per_step = (ranks * self.accumulation * self.batch_size) as u64;
        let Optimizing { config, learning_rate, text_encoder_rate } =
            Optimizing::of(self, &prepared, per_step, is_early, tell)?;

        let tokens = settings::hash_of_tokens(pipeline, &catalogue)?;
        let rows = (self.batch_size * on_device) as f64 / if self.recompute { 8.0 } else { 2.0 };
        let size = pipeline.size("resolution", self.data.size, rows)?;
        let read = |catalogue, data: &Data, stream| {
            Dataset::read(catalogue, data, pipeline, rows, Rng::new(self.seed).fork(stream), tell)
        };
        let subjects = read(catalogue, &self.data, "data")?;
        let class = match painter {
            Some((prior, painter)) => {
                let plain = Data { caption_dropout: 0.0, shuffle_caption: false, ..self.data.clone() };
                Some(read(prior.catalogue(self, &painter, tell)?, &plain, "class")?)
            }
            None => None,
        };
        let batches = Batches { tune: self, subjects, class, prompter: pipeline.prompter.clone(), ranks };

        let schedule = Schedule::new(self, learning_rate, batches.epoch(), per_step, is_early);
        let derived = Derived { learning_rate, text_encoder_rate, size, batches: &batches, tokens, is_early };
        let settings = Settings::of(self, pipeline, &derived);
        if let Some(checkpoint) = &checkpoint {
            settings.check(checkpoint)?;
        }
        Run { tune: self, batches, config, schedule, settings, checkpoint, tell }
            .go(prepared, &devices, output)
    }

    /// The files and folders that the model comes from.
    fn inputs(&self) -> Vec<&Path> {
        self.model.paths().into_iter().chain(self.selection.adapters.as_deref()).collect()
    }
}
