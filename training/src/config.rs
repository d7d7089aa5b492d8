//! The settings of a step.

use gradzoo_ops::{Precision, Rng};

use crate::error::require;
use crate::{AdamW, Optimizer, TrainError};

/// The optimizer, learning rate, clipping, precision and seed. The defaults are those of torch's AdamW, without
/// clipping.
#[derive(Clone, Debug)]
pub struct StepConfig {
    pub(crate) optimizer: Optimizer,
    pub(crate) learning_rate: f64,
    pub(crate) clip_norm: Option<f64>,
    pub(crate) precision: Precision,
    pub(crate) needs_finite_loss: bool,
    seed: u64,
}

impl Default for StepConfig {
    fn default() -> Self {
        Self {
            optimizer: AdamW::new().into(),
            learning_rate: 1e-3,
            clip_norm: None,
            precision: Precision::F32,
            needs_finite_loss: false,
            seed: 0,
        }
    }
}

impl StepConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the update rule.
    pub fn optimizer(mut self, optimizer: impl Into<Optimizer>) -> Self {
        self.optimizer = optimizer.into();
        self
    }

    /// Sets the learning rate.
    pub fn learning_rate(mut self, learning_rate: f64) -> Self {
        self.learning_rate = learning_rate;
        self
    }

    /// Scales the averaged gradients down so that their joint L2 norm is at most `limit`.
    pub fn clip_norm(mut self, limit: f64) -> Self {
        self.clip_norm = Some(limit);
        self
    }

    /// Trains in mixed precision, unless this is f32, which leaves the model's types as they are.
    ///
    /// Frozen weights are stored in this type. Trainable ones, their gradients and the optimizer's state are f32, and
    /// the loss gets a [copy](crate::Trainer::working_model) that is all in this type. With f16 the loss is scaled,
    /// and a step whose gradients overflow is [skipped](crate::Step::is_skipped).
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// Refuses a step whose loss is not finite even if its gradients are.
    pub fn finite_loss_only(mut self) -> Self {
        self.needs_finite_loss = true;
        self
    }

    /// Sets the seed of all randomness in the loss. Give every rank the same one.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// The generator for one micro-batch of one rank in one step, all counted from 0.
    pub fn rng(&self, step: u64, rank: usize, micro_batch: usize) -> Rng {
        Rng::new(self.seed).fork(&format!("step {step}, rank {rank}, micro-batch {micro_batch}"))
    }

    pub(crate) fn validate(&self) -> Result<(), TrainError> {
        let rate = self.learning_rate;
        require(rate.is_finite() && rate >= 0.0, "learning rate", "a finite number, zero or more", rate)?;
        if let Some(limit) = self.clip_norm {
            require(limit > 0.0, "clip norm", "a positive number", limit)?;
        }
        self.optimizer.validate()
    }
}
