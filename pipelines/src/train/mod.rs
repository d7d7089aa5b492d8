//! How a fine-tune is set up.

mod learning;
mod options;
mod output;
mod run;
mod saving;
mod selection;
mod settings;

use std::path::Path;

use gradzoo_ops::files::FileError;
use gradzoo_ops::{Rng, devices, params};
use gradzoo_training::{StepConfig, TrainError};
pub use options::{Decay, FineTune, Resume};
use output::Output;
use run::Run;
pub use selection::Selection;
use settings::{Derived, Settings};

use crate::data::{Caption, Catalogue};
use crate::error::refuse;
use crate::{Ending, Event, Pipeline, PipelineError};

impl FineTune {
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
        let pipeline = Pipeline::load_telling(&self.model, &device, tell)?;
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

    fn check_captions(
        &self,
        pipeline: &Pipeline,
        catalogue: &Catalogue,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<(), PipelineError> {
        let (tokenizer, room, mut long) =
            (&pipeline.prompter.tokenizers[0], pipeline.prompter.room(), Vec::new());
        for Caption { choices, source, .. } in &catalogue.captions {
            for caption in choices {
                let ids = tokenizer.first_words(caption, room + 1)?;
                if ids.len() > room {
                    long.push(source);
                }
                if let Some((token, _)) = &self.selection.token
                    && !ids.iter().take(room).any(|&id| id + 1 == tokenizer.size())
                {
                    let expected = format!("`{token}` among the first {room} tokens");
                    return Err(FileError::malformed(source, expected, format!("`{caption:.200}`")).into());
                }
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
