//! What a run has before it loads the model.

use std::path::{Path, PathBuf};

use burn::tensor::Device;

use super::logs::Logs;
use super::output::{self, Output};
use super::{FineTune, Resume};
use crate::{Event, PipelineError};

pub(super) struct Outset {
    pub(super) devices: Vec<Device>,
    pub(super) ranks: usize,
    /// Only in the first process.
    pub(super) output: Option<Output>,
    pub(super) checkpoint: Option<PathBuf>,
    /// The one that this process loads the model on.
    pub(super) device: Device,
    /// The ranks that share it.
    pub(super) ranks_on_device: usize,
    /// The samples in a step.
    pub(super) per_step: u64,
}

impl FineTune {
    /// Takes the output folder, and finds the checkpoint.
    pub(super) fn outset(
        &self,
        devices: Vec<Device>,
        ranks: usize,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Outset, PipelineError> {
        self.transport.notes().iter().for_each(|note| tell(Event::Note(note)));
        let output = (self.transport.process() == 0).then(|| Output::open(&self.output)).transpose()?;
        let checkpoint = output::starting_point(&self.output, &self.resume);
        self.check_is_free(checkpoint.as_deref(), self.saves_pipeline || self.model.is_hallo())?;
        Logs::check(&self.output)?;
        if self.resume == Resume::Latest && checkpoint.is_none() {
            tell(Event::Note("there is no checkpoint to resume from, so the run starts at the beginning"));
        }
        Ok(Outset {
            device: self.transport.share(&devices)[0].clone().without_autodiff().autodiff(),
            ranks_on_device: if self.transport.processes().is_some() {
                1
            } else {
                ranks.div_ceil(devices.len())
            },
            per_step: (ranks * self.accumulation * self.batch_size) as u64,
            devices,
            ranks,
            output,
            checkpoint,
        })
    }

    /// Refuses an output folder in which the result, which may be a model that `is_whole`, would replace something.
    pub(super) fn check_is_free(
        &self,
        checkpoint: Option<&Path>,
        is_whole: bool,
    ) -> Result<(), PipelineError> {
        let inputs = Vec::from_iter(self.model.paths().into_iter().chain(self.selection.adapters.as_deref()));
        output::check_is_free(&self.output, checkpoint, &inputs, is_whole)
    }

    /// For how many samples the activations are alive at once on a device.
    pub(super) fn rows(&self, outset: &Outset) -> f64 {
        (self.batch_size * outset.ranks_on_device) as f64 / if self.recompute { 8.0 } else { 2.0 }
    }
}
