//! What a run writes down of each step. A log that cannot be written does not end the run.

mod modules;
mod table;
mod tensorboard;

use std::path::Path;

use gradzoo_ops::files::FileError;
pub(super) use modules::ModuleNorms;
use table::Table;
use tensorboard::Board;

use super::FineTune;
use crate::Frames;

/// The norms by module are taken in each of the first so many steps, and then once in as many.
const NORMS_EVERY: u64 = 10;

/// The figures of a step.
pub(super) struct Record {
    pub(super) loss: f64,
    pub(super) learning_rate: f64,
    /// With Prodigy, the learning rate times its estimate.
    pub(super) step_size: Option<f64>,
    pub(super) gradient_norm: f64,
    pub(super) modules: ModuleNorms,
}

/// Only the first rank has any.
#[derive(Default)]
pub(super) struct Logs {
    table: Option<Table>,
    board: Option<Board>,
    /// Why logs have ended, until the user has been told.
    failures: Vec<FileError>,
}

impl Logs {
    /// Refuses an output folder in which another's file has the log's name.
    pub(super) fn check(output: &Path) -> Result<(), FileError> {
        table::earlier_rows(output).map(drop)
    }

    /// Goes on after the `taken` steps. If the run leaves later work behind in the folder `superseded`, that gets the log as it was.
    pub(super) fn open(tune: &FineTune, taken: u64, superseded: Option<&Path>) -> Self {
        let mut logs = Self::default();
        let table = Table::open(&tune.output, taken, superseded);
        let board = tune.tensorboard.as_ref().map(|folder| Board::open(&tune.output.join(folder), taken));
        logs.table = table.map_err(|error| logs.failures.push(error)).ok();
        logs.board = board.and_then(|board| board.map_err(|error| logs.failures.push(error)).ok());
        logs
    }

    /// Whether the step with this number, from 1, should be measured by module.
    pub(super) fn wants_modules(&self, step: u64) -> bool {
        self.board.is_some() && (step < NORMS_EVERY || step.is_multiple_of(NORMS_EVERY))
    }

    /// Before the first step there is no `record`.
    pub(super) fn write(&mut self, step: u64, record: Option<&Record>, validation_loss: Option<f64>) {
        attempt(&mut self.table, &mut self.failures, |table| table.add(step, record, validation_loss));
        let mut scalars = Vec::from_iter(validation_loss.map(|loss| ("validation_loss".to_owned(), loss)));
        if let Some(record) = record {
            let own = [
                ("loss", record.loss),
                ("lr", record.learning_rate),
                ("gradient_norm", record.gradient_norm),
            ];
            let step_size = record.step_size.map(|size| ("step_size", size));
            scalars.extend(own.into_iter().chain(step_size).map(|(tag, value)| (tag.to_owned(), value)));
            scalars.extend(record.modules.scalars());
        }
        attempt(&mut self.board, &mut self.failures, |board| board.scalars(step, scalars));
    }

    pub(super) fn picture(&mut self, step: u64, name: &str, frames: &Frames) {
        attempt(&mut self.board, &mut self.failures, |board| {
            board.picture(step, format!("validation/{name}"), frames)
        });
    }

    /// What has gone wrong since the last call.
    pub(super) fn notes(&mut self) -> Vec<String> {
        self.failures.drain(..).map(|error| format!("the run goes on without a log: {error}")).collect()
    }
}

fn attempt<T>(
    log: &mut Option<T>,
    failures: &mut Vec<FileError>,
    write: impl FnOnce(&mut T) -> Result<(), FileError>,
) {
    if let Some(Err(error)) = log.as_mut().map(write) {
        failures.push(error);
        *log = None;
    }
}
