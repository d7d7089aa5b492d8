//! One rank's replica, and the step that trains it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use burn::module::Module;
use burn::tensor::{DType, Device};
use gradzoo_ops::{AnyTensor, Precision, devices, params, widened};

use crate::average::Average;
use crate::error::require;
use crate::optimizer::State;
use crate::prodigy::Estimate;
use crate::scaling::LossScale;
use crate::update::{Treatment, treatments};
use crate::{
    Collective, CollectiveError, Gradients, Objective, StepConfig, StepObserver, ThreadRank, TrainError,
    evaluate, sync,
};

/// One rank's replica of a model, with its optimizer state.
pub struct Trainer<M> {
    pub(crate) model: M,
    pub(crate) device: Device,
    pub(crate) config: StepConfig,
    rank: usize,
    /// Absent once a step has failed on this rank alone: dropping it is what tells the others.
    pub(crate) ranks: Option<Box<dyn Collective>>,
    pub(crate) buffers: BTreeSet<String>,
    pub(crate) states: HashMap<String, State>,
    /// Of the parameters that are in a group.
    pub(crate) treatments: HashMap<String, Treatment>,
    /// Only Prodigy changes it.
    pub(crate) estimate: Estimate,
    pub(crate) average: Average,
    pub(crate) steps: u64,
    /// Only in f16.
    pub(crate) scale: Option<LossScale>,
}

/// What a step measured. It is the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    loss: f64,
    gradient_norm: f64,
    is_skipped: bool,
}

impl Step {
    /// The weighted mean loss over all micro-batches of all ranks, before the update.
    pub fn loss(&self) -> f64 {
        self.loss
    }

    /// The joint L2 norm of the averaged gradients, before clipping. It is infinite in a skipped step.
    pub fn gradient_norm(&self) -> f64 {
        self.gradient_norm
    }

    /// Whether the scaled gradients overflowed f16. No weight has changed then, and the loss scale has been halved.
    pub fn is_skipped(&self) -> bool {
        self.is_skipped
    }
}

impl<M: Module> Trainer<M> {
    /// Trains a replica of `model` alone, on `device` and with its autodiff settings.
    pub fn new(model: &M, device: &Device, config: StepConfig) -> Result<Self, TrainError> {
        Self::distributed(model, device, config, Box::new(ThreadRank::group(1).remove(0)))
    }

    /// Trains a replica of `model` as one of several ranks. It waits for the others, and starts from rank 0's
    /// values. Ranks on one device share the storage of the frozen weights.
    pub fn distributed(
        model: &M,
        device: &Device,
        config: StepConfig,
        mut ranks: Box<dyn Collective>,
    ) -> Result<Self, TrainError> {
        config.validate()?;
        require(device.is_autodiff(), "the device", "one with autodiff", device)?;
        devices::check_fusion(device)?;
        let precision = config.precision;
        if !device.supports_dtype(precision.dtype()) {
            return Err(TrainError::setting("the precision", "one that the device computes in", precision));
        }
        let model = stored_in(params::replica(model, device), precision);
        sync::compare_models(ranks.as_mut(), &model, precision)?;
        check_trainable(&model)?;
        let (buffers, treatments) = (params::buffer_names(&model), treatments(&config, &model)?);
        let model = sync::broadcast(ranks.as_mut(), model, |_| true)?;
        Ok(Self {
            average: if config.ema_decay.is_some() { Average::of(&model) } else { Average::default() },
            estimate: Estimate::START,
            buffers,
            treatments,
            model,
            device: device.clone(),
            config,
            rank: ranks.rank(),
            ranks: Some(ranks),
            states: HashMap::new(),
            steps: 0,
            scale: (precision == Precision::F16).then_some(LossScale::START),
        })
    }

    /// The replica as it is now.
    pub fn model(&self) -> &M {
        &self.model
    }

    /// The replica as the loss gets it. In mixed precision the [`model`](Self::model) has two float types and cannot
    /// run; this has the trainable weights rounded to the type of the frozen ones.
    pub fn working_model(&self) -> M {
        match self.config.precision {
            Precision::F32 => self.model.clone(),
            half => params::map(self.model.clone(), |_, value| in_dtype(value, half.dtype())),
        }
    }

    /// The [averaged model](Self::averaged_model) in one float type and without a graph, to sample or to validate with.
    pub fn inference_model(&self) -> M {
        let precision = self.config.precision;
        params::independent_copy(&self.averaged_model(), |value| match precision {
            Precision::F32 => value.constant(),
            half => value.constant().cast(half.dtype()),
        })
    }

    /// Ends the training and returns the replica.
    pub fn into_model(self) -> M {
        self.model
    }

    /// The number of steps that have been taken. One that failed or was skipped does not count.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The number of steps that were [skipped](Step::is_skipped). It is the same on every rank.
    pub fn skipped_steps(&self) -> u64 {
        self.scale.map_or(0, |scale| scale.skipped)
    }

    /// That of its configuration.
    pub fn precision(&self) -> Precision {
        self.config.precision
    }

    /// What the next step multiplies the loss by for its backward pass. It is 1 except in f16.
    pub fn loss_scale(&self) -> f64 {
        self.scale.map_or(1.0, |scale| scale.factor)
    }

    /// The learning rate of the next step.
    pub fn learning_rate(&self) -> f64 {
        self.config.learning_rate
    }

    /// The learning rate, and with Prodigy that times its estimate: about how far a step moves an element.
    pub fn step_size(&self) -> f64 {
        let factor = if self.config.optimizer.prodigy().is_some() { self.estimate.distance } else { 1.0 };
        self.config.learning_rate * factor
    }

    /// Whether Prodigy's estimate is still in its first rise, in which a sound parameter may not move yet.
    pub fn is_warming_up(&self) -> bool {
        self.config.optimizer.prodigy().is_some()
            && self.config.learning_rate > 0.0
            && self.estimate.is_warming_up(self.steps)
    }

    /// Sets the learning rate of the following steps.
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        self.config.learning_rate = learning_rate;
    }

    /// Takes one optimizer step on the weighted mean of this and the other ranks' micro-batches.
    ///
    /// A rank may have fewer micro-batches than another, or none. Afterwards all ranks hold the same bits; running
    /// statistics are rank 0's. If this rank fails or panics, the others' steps return an error.
    pub fn step<O: Objective<M>>(
        &mut self,
        objective: &O,
        micro_batches: &[O::Batch],
    ) -> Result<Step, TrainError> {
        self.step_observed(objective, micro_batches, &mut ())
    }

    /// Like [`step`](Self::step), showing each stage to `observer`.
    pub fn step_observed<O: Objective<M>>(
        &mut self,
        objective: &O,
        micro_batches: &[O::Batch],
        observer: &mut dyn StepObserver,
    ) -> Result<Step, TrainError> {
        let mut ranks = self.ranks.take().ok_or(CollectiveError::Lost(self.rank))?;
        let averaged = self
            .average(ranks.as_mut(), objective, micro_batches, observer)
            .and_then(|(loss, gradients)| Ok((loss, sync::norm(ranks.as_mut(), &gradients)?, gradients)));
        if averaged.is_ok() || ranks.size() == 1 {
            self.ranks = Some(ranks);
        }
        // From here on all ranks hold the same numbers, so they fail or go on together.
        let (loss, norm, gradients) = averaged?;
        observer.averaged(loss, &gradients);
        // No scale mends a forward pass that has overflowed.
        let has_overflowed = matches!(norm, Err(TrainError::NonFinite(_))) && loss.is_finite();
        if has_overflowed && self.scale.as_mut().is_some_and(LossScale::back_off) {
            return Ok(Step { loss, gradient_norm: f64::INFINITY, is_skipped: true });
        }
        let gradient_norm = norm?;
        if self.config.needs_finite_loss && !loss.is_finite() {
            return Err(TrainError::NonFiniteLoss(loss));
        }
        // The 1e-6 is torch's.
        let clip =
            self.config.clip_norm.map(|limit| limit / (gradient_norm + 1e-6)).filter(|&factor| factor < 1.0);
        self.update(gradients, clip, observer)?;
        if let Some(decay) = self.config.ema_decay {
            self.average.follow(&self.model, decay(self.steps));
        }
        self.steps += 1;
        self.scale.iter_mut().for_each(LossScale::count_step);
        Ok(Step { loss, gradient_norm, is_skipped: false })
    }

    fn average<O: Objective<M>>(
        &mut self,
        ranks: &mut dyn Collective,
        objective: &O,
        micro_batches: &[O::Batch],
        observer: &mut dyn StepObserver,
    ) -> Result<(f64, Gradients), TrainError> {
        self.config.validate()?;
        let weights: Vec<f64> = micro_batches.iter().map(|batch| objective.weight(batch)).collect();
        let is_weight = |weight: &f64| weight.is_finite() && *weight > 0.0;
        require(weights.iter().all(is_weight), "the micro-batches' weights", "positive numbers", &weights)?;
        let total_weight = sync::total(ranks, weights.iter().sum())?;
        require(total_weight > 0.0, "the micro-batches of all ranks", "at least one", 0)?;

        let (working, scale) = (self.working_model(), self.loss_scale());
        let (mut leaves, is_mixed) = (trainable(&working), self.config.precision != Precision::F32);
        let unscale = |gradient: AnyTensor| {
            let wide = if is_mixed { gradient.cast(DType::F32) } else { gradient };
            if scale == 1.0 { wide } else { wide * scale.recip() }
        };
        let (mut loss_share, mut gradients) = (0.0, Gradients::default());
        for (index, (batch, weight)) in micro_batches.iter().zip(weights).enumerate() {
            let rng = self.config.rng(self.steps, self.rank, index);
            let loss = evaluate(objective, &working, batch, rng, &self.device)?;
            observer.loss(&loss);
            let share = weight / total_weight;
            gradients.accumulate(widened(loss.clone()) * (share * scale), &leaves, unscale);
            loss_share += share * loss.into_scalar::<f64>();
        }
        // The rounded copies go, and the gradients are of the weights that they were made from.
        drop(working);
        if is_mixed {
            leaves = trainable(&self.model);
        }
        observer.local_gradients(&gradients);

        if !self.buffers.is_empty() {
            // Burn leaves a forward pass's statistics pending until `valid` or the same thread's next pass.
            drop(self.model.valid());
            self.model = sync::broadcast(ranks, self.model.clone(), |name| self.buffers.contains(name))?;
        }
        Ok((sync::total(ranks, loss_share)?, sync::sum_gradients(ranks, gradients, &leaves)?))
    }
}

impl<M> std::fmt::Debug for Trainer<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trainer")
            .field("rank", &self.rank)
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}

/// The `model` as a trainer keeps it: in mixed precision its frozen weights are rounded, and the rest are f32.
///
/// Each weight is freed as it is rounded, unless a clone of the model holds it. So calling this before the trainer is
/// made, which would round a copy, saves the memory of the unrounded model.
pub fn stored_in<M: Module>(model: M, precision: Precision) -> M {
    if precision == Precision::F32 {
        return model;
    }
    params::map(model, |_, value| {
        in_dtype(value, if value.is_trainable() { DType::F32 } else { precision.dtype() })
    })
}

/// A new leaf or constant in this type, unless `value` has it already.
fn in_dtype(value: &AnyTensor, dtype: DType) -> Option<AnyTensor> {
    (value.dtype() != dtype).then(|| value.without_autodiff().cast(dtype).in_place_of(value))
}

pub(crate) fn trainable<M: Module>(model: &M) -> BTreeMap<String, AnyTensor> {
    params::values(model).into_iter().filter(|(_, value)| value.is_trainable()).collect()
}

fn check_trainable<M: Module>(model: &M) -> Result<(), TrainError> {
    let leaves = trainable(model);
    if leaves.is_empty() {
        return Err(TrainError::NothingTrainable);
    }
    let mut owners = HashMap::new();
    for param in params::layout(model).into_iter().filter(|param| leaves.contains_key(&param.name)) {
        if let Some(first) = owners.insert(param.id, param.name.clone()) {
            return Err(TrainError::SharedId(first, param.name));
        }
    }
    Ok(())
}
