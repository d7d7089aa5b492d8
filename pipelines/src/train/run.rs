//! A fine-tune that is ready to begin, and the start of its ranks.

use std::path::PathBuf;

use burn::tensor::Device;
use gradzoo_training::threads::{joined, on_threads};
use gradzoo_training::{StepConfig, TrainError, Trainer};

use super::batches::Batches;
use super::output::Output;
use super::rank::Rank;
use super::saving::Saver;
use super::schedule::Schedule;
use super::selection::Prepared;
use super::settings::Settings;
use crate::{Ending, Event, FineTune, Pipeline, PipelineError};

pub(super) struct Run<'a> {
    pub(super) tune: &'a FineTune,
    pub(super) batches: Batches<'a>,
    pub(super) config: StepConfig,
    pub(super) schedule: Schedule<'a>,
    pub(super) settings: Settings,
    pub(super) checkpoint: Option<PathBuf>,
    pub(super) tell: &'a (dyn Fn(Event<'_>) + Sync),
}

impl Run<'_> {
    /// Only the first process has an `output`.
    pub(super) fn go(
        self,
        Prepared { pipeline, recipe, is_whole }: Prepared,
        devices: &[Device],
        output: Option<Output>,
    ) -> Result<Ending, PipelineError> {
        let mut saver =
            output.map(|output| Saver::new(self.tune, &self.settings, output, &pipeline, is_whole));
        let Pipeline { model, vae, has_zero_negative, .. } = pipeline;
        let connect = || self.tune.transport.connect(self.batches.ranks, devices);
        let lines = connect()?.into_iter().zip(connect()?).zip(connect()?);
        let starts = Vec::from_iter(lines.map(|lines| (lines, model.clone(), saver.take())));
        drop(model);

        let ended = on_threads("rank", starts, |(lines, model, saver)| {
            let (((device, trainers), (_, others)), (_, monitors)) = lines;
            let device = device.without_autodiff().autodiff();
            let trainer = Trainer::distributed(&model, &device, self.config.clone(), trainers)?;
            drop(model);
            let around = |model| {
                Pipeline::of(model, vae.clone(), self.batches.prompter.clone(), &device, has_zero_negative)
            };
            Rank::new(&self, trainer, others, device.clone(), saver, &around).run(&recipe, monitors)
        });
        let mut results = Vec::from_iter(ended.into_iter().map(joined));
        // A rank that only lost another, or only heard of a finding, is not the cause.
        results.sort_by_key(|result| match result {
            Err(PipelineError::Train(TrainError::Collective(_))) => 2,
            Err(_) => 0,
            Ok(Ending::NotTraining(Some(_))) => 1,
            Ok(_) => 3,
        });
        results.swap_remove(0)
    }
}
