//! What stays the same throughout a cell, and the data of its steps.

use burn::module::Module;
use burn::tensor::{DType, Device};
use gradzoo_ops::{AnyTensor, Precision, Rng, params, stats};
use gradzoo_training::{StepConfig, TrainError, evaluate};
use serde::{Deserialize, Serialize};

use super::declaration::Declaration;
use super::link::Link;
use super::tolerances::Tolerances;
use super::{Checker, cast};
use crate::{BatchRequest, Cell, Checkpointing, Recipe, Subject};

pub(super) struct Context<'a, S> {
    pub(super) checker: &'a Checker,
    pub(super) subject: &'a S,
    pub(super) cell: &'a Cell,
    pub(super) recipe: &'a Recipe,
    pub(super) declaration: &'a Declaration,
    /// That of the forward pass, and so of the batches.
    pub(super) dtype: DType,
    /// To the other processes, if the ranks are processes.
    pub(super) link: Option<&'a Link>,
}

/// The data of one step, and what is asked of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Plan {
    /// How many the first rank has, and how many each of the others.
    pub(super) micro_batches: (usize, usize),
    /// What the last rank's batches meet. The other ranks get ordinary ones.
    pub(super) condition: Option<String>,
    /// Whether a parameter with a sound gradient may stay where it is.
    pub(super) is_patient: bool,
}

impl Plan {
    pub(super) const PATIENT: Self = Self { micro_batches: (1, 1), condition: None, is_patient: true };

    /// Ordinary batches, on which everything must move.
    pub(super) fn strict(micro_batches: (usize, usize)) -> Self {
        Self { micro_batches, condition: None, is_patient: false }
    }
}

/// A micro-batch, with the generator that its loss gets.
pub(super) type Draw<B> = (B, Rng);

impl<S: Subject> Context<'_, S> {
    pub(super) fn in_dtype(&self, dtype: DType) -> Self {
        Self { dtype, ..*self }
    }

    pub(super) fn is_half(&self) -> bool {
        matches!(self.dtype, DType::F16 | DType::BF16)
    }

    pub(super) fn is_mixed(&self) -> bool {
        self.cell.precision != Precision::F32
    }

    pub(super) fn tolerances(&self) -> Tolerances {
        Tolerances::of(self.checker.device(), self.dtype)
    }

    /// Whether two results are as close as those of the very same operations are. On the CPU that is bit for bit.
    pub(super) fn is_repeat(&self, a: &AnyTensor, b: &AnyTensor) -> bool {
        stats::fingerprint(a) == stats::fingerprint(b)
            || stats::relative_error(a, b) < self.tolerances().repeat
    }

    pub(super) fn step_config(&self) -> StepConfig {
        self.checker.step.clone().precision(self.cell.precision)
    }

    /// The model as a forward pass needs it, which in mixed precision is all in one type.
    pub(super) fn working(&self, model: &S::Model) -> S::Model {
        if self.is_mixed() { cast(model, self.dtype) } else { model.clone() }
    }

    /// `device` as a rank uses it.
    pub(super) fn for_rank(&self, device: &Device) -> Device {
        let device = device.clone().autodiff();
        if self.cell.checkpointing == Checkpointing::Ops { device.gradient_checkpointing() } else { device }
    }

    /// The device with autodiff, but without Burn's checkpointing.
    pub(super) fn plain_device(&self) -> Device {
        self.checker.device().clone().autodiff()
    }

    /// The batch of a request that `rng` seeds and `change` completes.
    pub(super) fn batch(
        &self,
        rng: &Rng,
        device: &Device,
        change: impl FnOnce(&mut BatchRequest),
    ) -> S::Batch {
        let mut request = BatchRequest {
            rng: rng.fork("batch"),
            device: device.clone(),
            dtype: self.dtype,
            condition: None,
            redraw: None,
        };
        change(&mut request);
        self.checker.drawing(self.subject, rng, || self.subject.batch(&mut request))
    }

    /// The micro-batches of one rank in one step, for the rank and the reference alike.
    pub(super) fn draws(&self, step: u64, rank: usize, plan: &Plan, device: &Device) -> Vec<Draw<S::Batch>> {
        let condition = plan.condition.as_deref().filter(|_| rank + 1 == self.cell.ranks);
        let draw = |index| {
            let rng = self.checker.step.rng(step, rank, index);
            (
                self.batch(&rng.fork("data"), device, |request| {
                    request.condition = condition.map(Into::into)
                }),
                rng,
            )
        };
        (0..if rank == 0 { plan.micro_batches.0 } else { plan.micro_batches.1 }).map(draw).collect()
    }

    /// The loss of a model in training, on the plain device, with `changes` to its parameters and without a graph.
    pub(super) fn loss_with(
        &self,
        model: &S::Model,
        (batch, rng): &Draw<S::Batch>,
        changes: impl FnMut(&str, &AnyTensor) -> Option<AnyTensor>,
    ) -> Result<f64, TrainError> {
        let model = params::map(constant(model), changes);
        Ok(evaluate(self.subject, &model, batch, rng.clone(), &self.plain_device())?.into_scalar())
    }

    /// What the model returns. Its own randomness is the same in every call.
    pub(super) fn output(&self, model: &S::Model, batch: &S::Batch) -> Result<AnyTensor, TrainError> {
        let rng = self.checker.rng("output");
        let output = || self.subject.output(model, batch, &mut rng.fork("loss"));
        self.checker.drawing(self.subject, &rng, output).map_err(TrainError::Loss)
    }
}

/// A copy that is in training but builds no graph.
pub(super) fn constant<M: Module>(model: &M) -> M {
    params::independent_copy(model, AnyTensor::constant)
}
