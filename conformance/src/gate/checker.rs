//! The checker's settings.

use std::sync::Arc;

use burn::tensor::{DType, Device, FloatDType};
use gradzoo_checkpointing::{Checkpoint, Recompute};
use gradzoo_ops::devices;
use gradzoo_training::{Collective, Optimizer, StepConfig, ThreadRank, TrainError, Transport};

use super::shared::Shared;

/// How many of a schedule's rates are looked at.
const SCHEDULE_STEPS: usize = 100_000;
pub(super) const USUAL_LEARNING_RATE: f64 = 1e-3;

pub(super) type Wrapper = fn(ThreadRank) -> Box<dyn Collective>;

/// In which cells a check of the model runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    Never,
    /// In the first of those that [share](Checker::sharing) a model.
    EachModel,
    EveryCell,
}

/// Runs cells. Its setters put another part in the place of a sound one; it is never told that a part is faulty.
#[derive(Clone)]
pub struct Checker {
    /// Empty until they are set or [looked up](Self::on_devices).
    pub(super) devices: Vec<Device>,
    pub(super) transport: Transport,
    pub(super) seed: u64,
    pub(super) step: StepConfig,
    pub(super) first_rate: f64,
    pub(super) highest_rate: f64,
    pub(crate) dtype: Option<DType>,
    pub(super) checkpoint: Arc<dyn Checkpoint>,
    pub(super) wrapper: Option<Wrapper>,
    pub(super) uneven_shares: bool,
    pub(super) avoids_tf32: bool,
    /// What memory the cell needs, if this process does not have it.
    pub(super) shortage: Option<String>,
    pub(super) finite_differences: Extent,
    pub(super) resume: Extent,
    pub(super) samples: Option<usize>,
    pub(super) causal_axis: Option<usize>,
    pub(super) shared: Shared,
}

impl Default for Checker {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            transport: Transport::threads(Transport::TIMEOUT),
            seed: 0,
            step: StepConfig::new().clip_norm(1.0),
            first_rate: USUAL_LEARNING_RATE,
            highest_rate: USUAL_LEARNING_RATE,
            dtype: None,
            checkpoint: Arc::new(Recompute),
            wrapper: None,
            uneven_shares: false,
            avoids_tf32: false,
            shortage: None,
            finite_differences: Extent::EachModel,
            resume: Extent::EachModel,
            samples: None,
            causal_axis: None,
            shared: Shared::default(),
        }
    }
}

impl Checker {
    /// With seed 0, torch's AdamW at a learning rate of 1e-3, and the gradient norm clipped to 1. The ranks are
    /// threads, on the CPU or on [what `GRADZOO_DEVICE` names](devices::from_env).
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the devices, which the ranks take in turn. They must be of one kind.
    pub fn devices(self, devices: impl IntoIterator<Item = Device>) -> Self {
        Self { devices: devices.into_iter().map(Device::without_autodiff).collect(), ..self }
    }

    /// Holds a GPU with TF32 to the tolerances of one without, which are 30 times tighter for a gradient.
    ///
    /// It is for a model whose products all run in the kernels of [`gradzoo_ops::nn`], as the zoo's do. Burn's own would fail.
    pub fn without_tf32(self) -> Self {
        Self { avoids_tf32: true, ..self }
    }

    pub(super) fn meets_tf32(&self) -> bool {
        !self.avoids_tf32 && devices::uses_tf32(self.device())
    }

    /// Sets how the ranks reach each other.
    ///
    /// With MPI, every process must check the same cells in the same order, one at a time. The first one judges, and
    /// all get its report. A cell with another number of ranks than there are processes is skipped.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, wrapper: None, ..self }
    }

    /// Sets the seed of the batches, the adapters, the priming noise and the loss.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, step: self.step.seed(seed), ..self }
    }

    /// Sets the update rule.
    pub fn optimizer(self, optimizer: impl Into<Optimizer>) -> Self {
        Self { step: self.step.optimizer(optimizer), ..self }
    }

    /// Gives the parameters that `pattern` selects [settings of their own](StepConfig::group).
    pub fn group(self, pattern: impl Into<String>, share_of_rate: f64, weight_decay: Option<f32>) -> Self {
        Self { step: self.step.group(pattern, share_of_rate, weight_decay), ..self }
    }

    /// Keeps an [EMA](StepConfig::ema) of the weights, which must follow each of them and survive resuming.
    pub fn ema(self, decay: fn(u64) -> f64) -> Self {
        Self { step: self.step.ema(decay), ..self }
    }

    /// Sets the learning rate at which everything must move from the primed start.
    ///
    /// The other start has 1e-3, or this if it is higher.
    pub fn learning_rate(self, learning_rate: f64) -> Self {
        self.schedule([learning_rate])
    }

    /// Sets the learning rate of each step in turn. It may go on for ever: only the first 100,000 are read.
    ///
    /// After a step at the first rate, in which nothing has to move, the highest is used as the
    /// [learning rate](Self::learning_rate). So a warm-up from zero passes, and a schedule that stays there fails.
    pub fn schedule(self, rates: impl IntoIterator<Item = f64>) -> Self {
        let mut rates = rates.into_iter().take(SCHEDULE_STEPS);
        let first_rate = rates.next().unwrap_or(f64::NAN);
        Self { first_rate, highest_rate: rates.fold(first_rate, f64::max), ..self }
    }

    /// Casts the model's parameters to this type, and asks for batches in it. The optimizer then works in it too:
    /// this is plain half precision, and a cell in [mixed precision](crate::Cell::in_precision) is refused.
    ///
    /// Burn panics on mixed types, so a tensor that the model makes itself must follow the type of its input.
    pub fn dtype(self, dtype: FloatDType) -> Self {
        Self { dtype: Some(dtype.into()), ..self }
    }

    /// Sets the checkpoint of `ckpt-block` cells.
    pub fn checkpoint(self, checkpoint: impl Checkpoint + 'static) -> Self {
        Self { checkpoint: Arc::new(checkpoint), ..self }
    }

    /// Makes the ranks threads, and wraps each one's connection to the others.
    pub fn collective(self, connect: fn(ThreadRank) -> Box<dyn Collective>) -> Self {
        Self { transport: Transport::threads(self.transport.timeout()), wrapper: Some(connect), ..self }
    }

    /// Also takes a step in which the first rank has two micro-batches and every other rank one.
    pub fn uneven_shares(self) -> Self {
        Self { uneven_shares: true, ..self }
    }

    /// Compares the gradients with finite differences of the loss in every cell, and not only once for the cells that
    /// [share](Self::sharing) a model.
    pub fn finite_differences(self) -> Self {
        Self { finite_differences: Extent::EveryCell, ..self }
    }

    /// Leaves finite differences out, and with them detached paths and wrong backward passes. The report says so.
    pub fn without_finite_differences(self) -> Self {
        Self { finite_differences: Extent::Never, ..self }
    }

    /// Says that a batch has this many `samples`, 2 or more, and makes it an error if their independence cannot be
    /// checked. Otherwise their number is the first dimension of the first input.
    ///
    /// The inputs must come from the request's `normal` and `indices`, and the [output](crate::Subject::output) must
    /// have the samples in its first dimension. The model runs as for inference, so batch norm passes.
    pub fn independent_samples(self, samples: usize) -> Self {
        Self { samples: Some(samples), ..self }
    }

    /// Declares that on this `axis` of the [output](crate::Subject::output), no position may depend on a later one.
    ///
    /// The positions of an input are on the same axis, if it has as many as the output there, or one more.
    pub fn causal(self, axis: usize) -> Self {
        Self { causal_axis: Some(axis), ..self }
    }

    /// Saves, reloads and resumes in every cell, and not only once for the cells that [share](Self::sharing) a model.
    ///
    /// Saving after two steps, loading into a newly initialised model and taking two more must give the bits of four
    /// steps in a row. On a GPU, which adds in no fixed order, it must come within 2% of their way.
    pub fn resume(self) -> Self {
        Self { resume: Extent::EveryCell, ..self }
    }

    /// Leaves saving and resuming out, for a model that is never saved. The report says so.
    pub fn without_resume(self) -> Self {
        Self { resume: Extent::Never, ..self }
    }

    /// Lets this checker and its clones run the checks of the model once for each family, adapter setting and
    /// precision, and share the reference, as a [`Gate`](crate::Gate) does. They must check one subject for each
    /// family, with one setting.
    pub fn sharing(self) -> Self {
        Self { shared: Shared::keeping(), ..self }
    }

    /// Makes the cell inconclusive for this `reason`, since it would not fit in this process's memory.
    ///
    /// Under MPI the other processes hear of it and leave the cell too, so none waits for this one.
    pub fn short_of_memory(self, reason: impl Into<String>) -> Self {
        Self { shortage: Some(reason.into()), ..self }
    }

    /// The type that the model is [cast to](Self::dtype), if one is set.
    pub fn cast_dtype(&self) -> Option<DType> {
        self.dtype
    }

    /// The device of the reference and of this process's first rank, on which to load a model.
    pub fn first_device(&self) -> Result<Device, TrainError> {
        Ok(self.on_devices()?.device().clone())
    }

    /// The same with the devices that this process uses, of which there is then at least one.
    pub fn on_devices(&self) -> Result<Self, TrainError> {
        let all = if self.devices.is_empty() { devices::from_env()? } else { self.devices.clone() };
        Ok(Self { devices: self.transport.share(&all).to_vec(), ..self.clone() })
    }

    /// That of the reference and of this process's first rank.
    pub(crate) fn device(&self) -> &Device {
        &self.devices[0]
    }

    /// The values of a matrix's `ddp` axis: that of the MPI job, or 1 and `several`, which is by default one a device.
    ///
    /// Devices count once they are set or [looked up](Self::on_devices).
    pub fn rank_counts(&self, several: Option<usize>) -> Vec<usize> {
        let several = several.unwrap_or(self.devices.len().max(2));
        match self.transport.processes() {
            Some(processes) => vec![processes],
            None => [1].into_iter().chain((several > 1).then_some(several)).collect(),
        }
    }

    /// How many of a cell's ranks share the first device, of those that are set or [looked up](Self::on_devices).
    pub fn ranks_on_device(&self, ranks: usize) -> usize {
        if self.transport.processes().is_some() { 1 } else { ranks.div_ceil(self.devices.len().max(1)) }
    }
}

impl std::fmt::Debug for Checker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Checker")
            .field("devices", &self.devices)
            .field("transport", &self.transport)
            .field("step", &self.step)
            .finish_non_exhaustive()
    }
}
