//! The checker's settings.

use std::sync::Arc;

use burn::tensor::{DType, Device, FloatDType};
use gradzoo_checkpointing::{Checkpoint, Recompute};
use gradzoo_training::{Collective, Optimizer, StepConfig, ThreadRank};

/// How many of a schedule's rates are looked at.
const SCHEDULE_STEPS: usize = 100_000;
pub(super) const USUAL_LEARNING_RATE: f64 = 1e-3;

/// Runs cells. Its setters put another part in the place of a sound one; it is never told that a part is faulty.
#[derive(Clone)]
pub struct Checker {
    pub(super) device: Device,
    pub(super) seed: u64,
    pub(super) step: StepConfig,
    pub(super) first_rate: f64,
    pub(super) highest_rate: f64,
    pub(super) dtype: Option<DType>,
    pub(super) checkpoint: Arc<dyn Checkpoint>,
    pub(super) connect: fn(ThreadRank) -> Box<dyn Collective>,
    pub(super) finite_differences: bool,
    pub(super) samples: Option<usize>,
    pub(super) resume: bool,
}

impl Default for Checker {
    fn default() -> Self {
        Self {
            device: Device::flex(),
            seed: 0,
            step: StepConfig::new().clip_norm(1.0),
            first_rate: USUAL_LEARNING_RATE,
            highest_rate: USUAL_LEARNING_RATE,
            dtype: None,
            checkpoint: Arc::new(Recompute),
            connect: |rank| Box::new(rank),
            finite_differences: false,
            samples: None,
            resume: false,
        }
    }
}

impl Checker {
    /// On the CPU, with seed 0, torch's AdamW at a learning rate of 1e-3, and the gradient norm clipped to 1.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the seed of the batches, the adapters, the priming noise and the loss.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, step: self.step.seed(seed), ..self }
    }

    /// Sets the update rule.
    pub fn optimizer(self, optimizer: impl Into<Optimizer>) -> Self {
        Self { step: self.step.optimizer(optimizer), ..self }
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

    /// Casts the model's parameters to this type, and asks for batches in it. The optimizer then works in it too.
    ///
    /// Burn panics on mixed types, so a tensor that the model makes itself must follow the type of its input.
    pub fn dtype(self, dtype: FloatDType) -> Self {
        Self { dtype: Some(dtype.into()), ..self }
    }

    /// Sets the checkpoint of `ckpt-block` cells.
    pub fn checkpoint(self, checkpoint: impl Checkpoint + 'static) -> Self {
        Self { checkpoint: Arc::new(checkpoint), ..self }
    }

    /// Wraps each rank's connection to the others.
    pub fn collective(self, connect: fn(ThreadRank) -> Box<dyn Collective>) -> Self {
        Self { connect, ..self }
    }

    /// Also compares each tensor's gradient with the slope of the loss, which finds a wrong backward pass.
    ///
    /// It takes four forward passes a tensor, in f64 if the model can run in that. A deliberate stop-gradient or
    /// straight-through estimator fails it.
    pub fn finite_differences(self) -> Self {
        Self { finite_differences: true, ..self }
    }

    /// Also checks that no sample's output depends on another's input. A batch has this many `samples`, 2 or more.
    ///
    /// The inputs must come from the request's `normal` and `indices`, and the [output](crate::Subject::output) must
    /// have the samples in its first dimension. The model runs as for inference, so batch norm passes.
    pub fn independent_samples(self, samples: usize) -> Self {
        Self { samples: Some(samples), ..self }
    }

    /// Also checks that saving after two steps, loading into a newly initialised model and taking two more gives the
    /// bits of four steps in a row.
    pub fn resume(self) -> Self {
        Self { resume: true, ..self }
    }
}

impl std::fmt::Debug for Checker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Checker")
            .field("device", &self.device)
            .field("step", &self.step)
            .finish_non_exhaustive()
    }
}
