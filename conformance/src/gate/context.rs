//! What stays the same throughout a cell, and the data of its steps.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use burn::module::Module;
use burn::tensor::{DType, Device, Tensor};
use gradzoo_checkpointing::{block_paths, disable};
use gradzoo_ops::{AnyTensor, Precision, Rng, custom_vjp, devices, params, seeded, stats};
use gradzoo_training::{StepConfig, TrainError, evaluate};
use gradzoo_verdicts::Scope;
use serde::{Deserialize, Serialize};

use super::known::KnownPasses;
use super::link::Link;
use super::watchdog::Watchdog;
use super::{Checker, Stop};
use crate::tolerances::Tolerances;
use crate::{BatchRequest, Cell, Checkpointing, Recipe, Subject};

pub(super) struct Context<'a, S> {
    pub(super) checker: &'a Checker,
    pub(super) subject: &'a S,
    pub(super) cell: &'a Cell,
    pub(super) recipe: &'a Recipe,
    pub(super) scope: &'a Scope,
    /// That of the forward pass, and so of the batches.
    pub(super) dtype: DType,
    /// Of the steps' data and randomness.
    pub(super) seed: u64,
    /// False if dropout and the like are switched off.
    pub(super) has_random_layers: bool,
    /// To the other processes, if the ranks are processes.
    pub(super) link: Option<&'a Link>,
    pub(super) watchdog: &'a Watchdog,
    pub(super) trace: &'a Trace,
}

impl<S> Clone for Context<'_, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S> Copy for Context<'_, S> {}

/// What an attempt leaves behind apart from its verdicts.
#[derive(Default)]
pub(super) struct Trace(Mutex<Traces>);

#[derive(Default)]
pub(super) struct Traces {
    /// Of the steps and their references.
    pub(super) losses: Vec<f64>,
    /// The norm of each gradient's rounding noise when it was last measured, which saves measuring it in every step.
    pub(super) noise: HashMap<String, f64>,
    /// Those of earlier cells, and this attempt's own.
    pub(super) passes: KnownPasses,
    /// Whether another thread has shown, as when one forward pass gave two results.
    pub(super) has_varied: bool,
    /// Only in f16.
    pub(super) skipped_steps: Option<u64>,
}

impl Trace {
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Traces) -> T) -> T {
        work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// The data of one step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Plan {
    /// The micro-batches of the first rank.
    pub(super) first: usize,
    /// Those of each other rank.
    pub(super) others: usize,
    /// What the last rank's batches meet. The other ranks get ordinary ones.
    pub(super) condition: Option<String>,
}

impl Plan {
    pub(super) const SINGLE: Self = Self { first: 1, others: 1, condition: None };
}

/// A micro-batch, with the generator that its loss gets.
pub(super) type Draw<B> = (B, Rng);

impl<S: Subject> Context<'_, S> {
    pub(super) fn in_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// The same with the other data that `label` names.
    pub(super) fn with_other_data(self, label: &str) -> Self {
        Self { seed: self.checker.rng(label).next_u64(), ..self }
    }

    pub(super) fn is_half(&self) -> bool {
        matches!(self.dtype, DType::F16 | DType::BF16)
    }

    pub(super) fn is_mixed(&self) -> bool {
        self.cell.precision != Precision::F32
    }

    /// Whether the model is in half precision only because the cell is, and so can run in f32.
    pub(super) fn is_narrowed(&self) -> bool {
        self.is_half() && (self.is_mixed() || self.checker.dtype.is_some())
    }

    /// For questions about the model's structure, which f32 answers more sharply than half precision.
    pub(super) fn widened(self, model: &S::Model) -> (Self, S::Model) {
        if self.is_narrowed() {
            (self.in_dtype(DType::F32), disable(cast(model, DType::F32)))
        } else {
            (self, disable(model.clone()))
        }
    }

    pub(super) fn tolerances(&self) -> Tolerances {
        Tolerances::of(self.checker.device(), self.dtype, self.checker.meets_tf32())
    }

    /// Whether two results are as close as those of the very same operations are. On the CPU that is bit for bit.
    pub(super) fn is_repeat(&self, a: &AnyTensor, b: &AnyTensor) -> bool {
        stats::fingerprint(a) == stats::fingerprint(b)
            || stats::relative_error(a, b) < self.tolerances().repeat
    }

    /// The same for two losses.
    pub(super) fn is_same_loss(&self, a: f64, b: f64) -> bool {
        a.to_bits() == b.to_bits() || (a - b).abs() < self.tolerances().repeat * a.abs()
    }

    /// How many passes a search may take: `most` for a small model, and fewer for a large one.
    pub(super) fn budget(&self, most: usize) -> usize {
        const SMALL: f64 = 3e6;
        let share = (SMALL / self.elements(|_| true)).min(1.0);
        ((most as f64 * share) as usize).max(most / 16)
    }

    /// Whether a copy of the model costs so much that only a suspicion is worth one.
    pub(super) fn is_large(&self) -> bool {
        self.elements(|_| true) > 1e8
    }

    /// Whether there is memory for this many further copies in f32 of all tensors, and of those that train.
    pub(super) fn has_room_for(&self, of_all: f64, of_trainable: f64) -> bool {
        let elements =
            of_all * self.elements(|_| true) + of_trainable * self.elements(|is_expected| is_expected);
        4.0 * elements < devices::memory(self.checker.device())
    }

    fn elements(&self, selected: impl Fn(bool) -> bool) -> f64 {
        let params = self.scope.params().iter().filter(|param| selected(param.is_expected));
        params.map(|param| param.shape.iter().product::<usize>() as f64).sum()
    }

    /// A sign of life between passes, for the watchdog and for the processes that wait. Not for a rank's thread.
    pub(super) fn beat(&self) {
        self.watchdog.beat();
        if let Some(link) = self.link {
            link.keep_waiting();
        }
    }

    pub(super) fn step_config(&self) -> StepConfig {
        self.checker.step.clone().seed(self.seed).precision(self.cell.precision)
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

    pub(super) fn request(&self, rng: &Rng, device: &Device) -> BatchRequest {
        BatchRequest::new(rng.fork("batch"), device.clone(), self.dtype)
    }

    /// The subject's batch for a `request` that `rng` has seeded.
    pub(super) fn batch(&self, rng: &Rng, request: &mut BatchRequest) -> S::Batch {
        self.checker.drawing(self.subject, rng, || self.subject.batch(request))
    }

    /// The micro-batches of one rank in one step, for the rank and the reference alike.
    pub(super) fn draws(&self, step: u64, rank: usize, plan: &Plan, device: &Device) -> Vec<Draw<S::Batch>> {
        let condition = plan.condition.as_deref().filter(|_| rank + 1 == self.cell.ranks);
        let count = if rank == 0 { plan.first } else { plan.others };
        (0..count)
            .map(|index| self.draw(self.step_config().rng(step, rank, index), condition, device))
            .collect()
    }

    /// The first micro-batch of a run, on the plain device.
    pub(super) fn first_draw(&self, condition: Option<&str>) -> Draw<S::Batch> {
        self.draw(self.step_config().rng(0, 0, 0), condition, &self.plain_device())
    }

    fn draw(&self, rng: Rng, condition: Option<&str>, device: &Device) -> Draw<S::Batch> {
        let data = rng.fork("data");
        let mut request = self.request(&data, device);
        request.condition = condition.map(Into::into);
        (self.batch(&data, &mut request), rng)
    }

    /// The loss of a model in training, on the plain device, with `changes` to its parameters and without a graph.
    pub(super) fn loss_with(
        &self,
        model: &S::Model,
        (batch, rng): &Draw<S::Batch>,
        mut changes: impl FnMut(&str, &AnyTensor) -> Option<AnyTensor>,
    ) -> Result<f64, TrainError> {
        self.beat();
        let device = self.plain_device();
        let model = params::map(constant(model), |name, value| {
            changes(name, &value.without_autodiff()).map(|changed| changed.constant_on(&device))
        });
        Ok(evaluate(self.subject, &model, batch, rng.clone(), &device)?.into_scalar())
    }

    /// What the model returns. Its own randomness follows from `rng`.
    pub(super) fn output(
        &self,
        model: &S::Model,
        batch: &S::Batch,
        rng: &Rng,
    ) -> Result<AnyTensor, TrainError> {
        self.beat();
        let rng = rng.fork("output");
        let output = || self.subject.output(model, batch, &mut rng.fork("loss"));
        self.checker.drawing(self.subject, &rng, output).map_err(TrainError::Loss)
    }
}

impl Checker {
    /// The subject's model with the techniques of the recipe and of the cell.
    pub(super) fn prepare<S: Subject>(
        &self,
        subject: &S,
        cell: &Cell,
        recipe: &Recipe,
        rng: &Rng,
    ) -> Result<S::Model, Stop> {
        let mut model = disable(self.drawing(subject, rng, || {
            let model = subject.model(&self.device().clone().autodiff());
            // Lazy parameters draw when they are first read.
            params::values(&model);
            model
        }));
        if let Some(dtype) = self.dtype {
            model = cast(&model, dtype);
        }
        let mut techniques = recipe.preparation();
        if cell.checkpointing == Checkpointing::Block {
            if block_paths(&model).is_empty() {
                return Err(Stop::Skip("the model marks no block".to_owned()));
            }
            techniques = techniques.checkpoint_with(&recipe.blocks, self.checkpoint.clone());
        }
        Ok(techniques.apply(model, rng)?)
    }

    pub(super) fn rng(&self, purpose: &str) -> Rng {
        Rng::new(self.seed).fork(purpose)
    }

    /// Runs `work` of the subject's, with Burn's generator seeded if the subject draws from it.
    pub(super) fn drawing<S: Subject, T>(&self, subject: &S, rng: &Rng, work: impl FnOnce() -> T) -> T {
        if subject.draws_from_burn() {
            seeded(rng.fork("Burn").next_u64(), self.device(), work)
        } else {
            work()
        }
    }
}

/// A copy that is in training but builds no graph.
pub(super) fn constant<M: Module>(model: &M) -> M {
    params::independent_copy(model, AnyTensor::constant)
}

/// Takes the leaves of a model that waits out of Burn's books. They can still get gradients.
///
/// Each backward pass sweeps every leaf that has not been through one, and each checkpointed block has passes of its own.
pub(super) fn set_aside<M: Module>(model: &M) {
    let mut leaves: Vec<_> = params::values(model).into_iter().map(|(_, value)| value).collect();
    leaves.retain(AnyTensor::is_trainable);
    let Some(first) = leaves.first() else { return };
    let token = Tensor::<1>::zeros([1], &first.device()).into();
    custom_vjp(vec![token], &leaves, |_| Vec::new()).swap_remove(0).into_ranked::<1>().backward();
}

/// A copy in which every parameter and running statistic has this float type.
pub(super) fn cast<M: Module>(model: &M, dtype: DType) -> M {
    params::independent_copy(model, |value| value.constant().cast(dtype).in_place_of(value))
}

/// Noise of this deviation in the shape, float type and place of `value`, without autodiff.
pub(super) fn noise_like(value: &AnyTensor, deviation: f64, mut rng: Rng) -> AnyTensor {
    rng.normal(&value.shape(), 1.0, &value.device().without_autodiff()).cast(value.dtype()) * deviation
}
