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
    pub(crate) groups: Vec<Group>,
    pub(crate) ema_decay: Option<fn(u64) -> f64>,
    seed: u64,
}

/// Parameters with settings of their own.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub(crate) pattern: String,
    pub(crate) share_of_rate: f64,
    pub(crate) weight_decay: Option<f32>,
}

impl Default for StepConfig {
    fn default() -> Self {
        Self {
            optimizer: AdamW::new().into(),
            learning_rate: 1e-3,
            clip_norm: None,
            precision: Precision::F32,
            needs_finite_loss: false,
            groups: Vec::new(),
            ema_decay: None,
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

    /// Gives the parameters that a [`pattern`](gradzoo_ops::Pattern) selects this share of the learning rate, and
    /// perhaps another weight decay. A parameter is in the first group that selects it, and no group may be empty.
    pub fn group(
        mut self,
        pattern: impl Into<String>,
        share_of_rate: f64,
        weight_decay: Option<f32>,
    ) -> Self {
        self.groups.push(Group { pattern: pattern.into(), share_of_rate, weight_decay });
        self
    }

    /// Keeps an [EMA](crate::Trainer::averaged_model) of the trainable weights. `decay` gives the share of it that each
    /// step keeps, such as [`ema_decay`](crate::ema_decay).
    pub fn ema(mut self, decay: fn(u64) -> f64) -> Self {
        self.ema_decay = Some(decay);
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
        for group in &self.groups {
            let share = group.share_of_rate;
            require(share.is_finite() && share >= 0.0, "a group's share of the rate", "zero or more", share)?;
            let is_one_rate = share == 1.0 || self.optimizer.prodigy().is_none();
            require(is_one_rate, "a group's share of the rate", "1, since Prodigy has one step size", share)?;
            self.optimizer_of(group)?.validate()?;
        }
        self.optimizer.validate()
    }

    pub(crate) fn optimizer_of(&self, group: &Group) -> Result<Optimizer, TrainError> {
        let Some(decay) = group.weight_decay else { return Ok(self.optimizer.clone()) };
        let refusal =
            || TrainError::setting("a group's weight decay", "AdamW or Prodigy", "one of Burn's optimizers");
        self.optimizer.with_weight_decay(decay).ok_or_else(refusal)
    }
}
