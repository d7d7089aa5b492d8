//! When a run saves, and what it writes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use gradzoo_conformance::Report;
use gradzoo_lora::Dialect;
use gradzoo_ops::{AnyTensor, Precision, params};
use gradzoo_training::Trainer;

use super::output::{Output, REPORT, STATE};
use super::settings::Settings;
use super::task::{ModelOf, Task};
use super::{FineTune, learning};
use crate::PipelineError;

/// Why a checkpoint is written.
#[derive(Clone, Copy)]
pub(super) enum Occasion<'a> {
    /// The user has asked for it, by its step or by interrupting.
    Asked,
    Timer,
    /// The run stops, with this report if the monitor has stopped it.
    Failure(Option<&'a Report>),
}

/// Only the first rank has one.
pub(super) struct Saver<'a, T> {
    tune: &'a FineTune,
    task: &'a T,
    settings: &'a Settings,
    output: Output,
    /// Mixed precision rounds the frozen weights, and a whole model is to have them as they were.
    unrounded: HashMap<String, AnyTensor>,
    /// Whether the result is a whole model, without files of adapters or of a token.
    is_whole: bool,
    /// Of the last checkpoint.
    saved_step: u64,
    saved_at: Instant,
    /// The last checkpoint, if only the timer wanted it. The next takes its place.
    timed: Option<PathBuf>,
}

impl<'a, T: Task> Saver<'a, T> {
    pub(super) fn new(
        tune: &'a FineTune,
        task: &'a T,
        settings: &'a Settings,
        output: Output,
        model: &ModelOf<T>,
        is_whole: bool,
    ) -> Self {
        let mut unrounded = HashMap::new();
        if tune.precision != Precision::F32 && (is_whole || tune.saves_pipeline) {
            unrounded.extend(params::values(model).into_iter().filter(|(_, value)| !value.is_trainable()));
        }
        Self {
            tune,
            task,
            settings,
            output,
            unrounded,
            is_whole,
            saved_step: 0,
            saved_at: Instant::now(),
            timed: None,
        }
    }

    /// It returns the folder to which it has moved what going on from this `checkpoint` would replace, if anything.
    pub(super) fn start_from(
        &mut self,
        checkpoint: &Path,
        step: u64,
    ) -> Result<Option<PathBuf>, PipelineError> {
        self.saved_step = step;
        Ok(self.output.make_room(checkpoint, step)?)
    }

    pub(super) fn is_time(&self) -> bool {
        self.tune.checkpoint_interval.is_some_and(|interval| self.saved_at.elapsed() >= interval)
    }

    /// Writes nothing if this step has a checkpoint, or if a weight is not finite.
    pub(super) fn checkpoint(
        &mut self,
        trainer: &Trainer<ModelOf<T>>,
        occasion: Occasion<'_>,
    ) -> Result<Option<PathBuf>, PipelineError> {
        // A run that fails may have gone back behind its last checkpoint.
        let is_failure = matches!(occasion, Occasion::Failure(_));
        let is_saved = if is_failure {
            self.output.has_checkpoint(trainer.steps())
        } else {
            trainer.steps() <= self.saved_step
        };
        if is_saved || trainer.steps() == 0 || learning::broken_weight(trainer.model()).is_some() {
            return Ok(None);
        }
        let folder = self.output.checkpoint(trainer.steps(), |folder| {
            trainer.save_state(&folder.join(STATE))?;
            self.write(&trainer.averaged_model(), &self.tune.dialects, folder)?;
            if let Occasion::Failure(Some(report)) = occasion {
                report.save(&folder.join(REPORT))?;
            }
            Ok(self.settings.save(folder)?)
        })?;
        (self.saved_step, self.saved_at) = (trainer.steps(), Instant::now());
        // The earlier checkpoints of a run that fails may be better than its last.
        if is_failure {
            return Ok(Some(folder));
        }
        if let Some(timed) = self.timed.take().filter(|timed| timed.exists()) {
            self.output.remove(&timed)?;
        }
        match (occasion, self.tune.checkpoints_kept) {
            (Occasion::Timer, _) => self.timed = Some(folder.clone()),
            (_, Some(count)) => self.output.keep_latest(count)?,
            _ => {}
        }
        Ok(Some(folder))
    }

    /// An earlier result in another dialect is written anew, so that none is stale.
    pub(super) fn result(&self, model: &ModelOf<T>) -> Result<(), PipelineError> {
        let mut dialects = self.tune.dialects.clone();
        dialects.extend(self.output.dialects().filter(|dialect| !self.tune.dialects.contains(dialect)));
        self.output.result(|folder| {
            if self.tune.saves_pipeline && !self.is_whole {
                self.write_whole(model, folder)?;
            }
            self.write(model, &dialects, folder)
        })
    }

    /// The whole model, or else the adapters and the token, whichever there are.
    fn write(&self, model: &ModelOf<T>, dialects: &[Dialect], folder: &Path) -> Result<(), PipelineError> {
        if self.is_whole {
            return self.write_whole(model, folder);
        }
        if !gradzoo_lora::adapter_names(model).is_empty() {
            for dialect in dialects {
                gradzoo_lora::save(model, &folder.join(dialect.file_name()), *dialect)?;
            }
        }
        self.task.save_token(model, folder)
    }

    fn write_whole(&self, model: &ModelOf<T>, folder: &Path) -> Result<(), PipelineError> {
        let unrounded = params::map(model.clone(), |name, _| self.unrounded.get(name).cloned());
        self.task.save_whole(gradzoo_lora::merge(unrounded)?, folder)
    }
}
