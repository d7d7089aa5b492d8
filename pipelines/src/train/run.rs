//! A fine-tune that is ready to begin, and the start of its ranks.

use gradzoo_conformance::Recipe;
use gradzoo_training::threads::{joined, on_threads};
use gradzoo_training::{StepConfig, TrainError, Trainer, stored_in};

use super::outset::Outset;
use super::rank::{Plan, Rank};
use super::saving::Saver;
use super::schedule::Schedule;
use super::settings::Settings;
use super::task::{ModelOf, Task};
use crate::{Ending, Event, FineTune, PipelineError};

pub(super) struct Run<'a, T> {
    pub(super) tune: &'a FineTune,
    pub(super) task: T,
    pub(super) recipe: Recipe,
    /// Whether the result is a whole model, and not only adapters or a token.
    pub(super) is_whole: bool,
    pub(super) config: StepConfig,
    pub(super) schedule: Schedule<'a>,
    pub(super) settings: Settings,
    pub(super) tell: &'a (dyn Fn(Event<'_>) + Sync),
}

impl<T: Task> Run<'_, T> {
    pub(super) fn go(self, model: ModelOf<T>, outset: Outset) -> Result<Ending, PipelineError> {
        let Self { tune, task, recipe, is_whole, config, schedule, settings, tell } = self;
        let Outset { devices, ranks, output, checkpoint, .. } = outset;
        if let Some(checkpoint) = &checkpoint {
            settings.check(checkpoint)?;
        }
        let plan = Plan { tune, task, config, schedule, settings, checkpoint, tell };
        let mut saver =
            output.map(|output| Saver::new(tune, &plan.task, &plan.settings, output, &model, is_whole));
        let model = stored_in(model, tune.precision);
        let connect = || tune.transport.connect(ranks, &devices);
        let lines = connect()?.into_iter().zip(connect()?).zip(connect()?);
        let starts = Vec::from_iter(lines.map(|lines| (lines, model.clone(), saver.take())));
        drop(model);

        let ended = on_threads("rank", starts, |(lines, model, saver)| {
            let (((device, trainers), (_, others)), (_, monitors)) = lines;
            let device = device.without_autodiff().autodiff();
            let trainer = Trainer::distributed(&model, &device, plan.config.clone(), trainers)?;
            drop(model);
            Rank::new(&plan, trainer, others, device, saver).run(&recipe, monitors)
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
