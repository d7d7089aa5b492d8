//! How a fine-tune is set up.

mod batches;
mod checks;
mod learning;
mod logs;
mod migration;
mod optimizing;
mod options;
mod output;
mod outset;
mod prior;
mod prompted;
mod rank;
mod run;
mod saving;
mod schedule;
mod selection;
mod settings;
mod talking;
mod task;
mod validation;

use gradzoo_ops::devices;
use gradzoo_training::TrainError;
pub use options::{FineTune, Resume};
pub use prior::Prior;
pub use schedule::Decay;
pub use selection::Selection;
pub use validation::{Interval, Validation};

use crate::data::TalkFiles;
use crate::{Ending, Event, PipelineError};

impl FineTune {
    /// Runs it, and tells `tell` how it goes. With several processes, only the first tells and saves.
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
        if self.model.is_hallo() {
            self.refuse_what_hallo_lacks()?;
            let files = TalkFiles::all_at(&self.data.path, tell)?;
            return self.run_talking(files, self.outset(devices, ranks, tell)?, tell);
        }
        let catalogue = self.catalogue(tell)?;
        let outset = self.outset(devices, ranks, tell)?;
        let migrated = match &outset.checkpoint {
            Some(checkpoint) => migration::migrated(self, checkpoint, tell)?,
            None => None,
        };
        migrated.as_ref().unwrap_or(self).run_prompted(catalogue, outset, migrated.is_some(), tell)
    }
}
