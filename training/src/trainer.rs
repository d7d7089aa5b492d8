//! One rank's replica, and the step that trains it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_ops::{AnyTensor, params};

use crate::error::require;
use crate::optimizer::{State, Update};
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
    ranks: Option<Box<dyn Collective>>,
    pub(crate) buffers: BTreeSet<String>,
    pub(crate) states: HashMap<String, State>,
    pub(crate) steps: u64,
}

/// What a step measured. It is the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    loss: f64,
    gradient_norm: f64,
}

impl Step {
    /// The weighted mean loss over all micro-batches of all ranks, before the update.
    pub fn loss(&self) -> f64 {
        self.loss
    }

    /// The joint L2 norm of the averaged gradients, before clipping.
    pub fn gradient_norm(&self) -> f64 {
        self.gradient_norm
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
        let model = params::replica(model, device);
        sync::compare_models(ranks.as_mut(), &model)?;
        check_trainable(&model)?;
        Ok(Self {
            buffers: params::buffer_names(&model),
            model: sync::broadcast(ranks.as_mut(), model, |_| true)?,
            device: device.clone(),
            config,
            rank: ranks.rank(),
            ranks: Some(ranks),
            states: HashMap::new(),
            steps: 0,
        })
    }

    /// The replica as it is now.
    pub fn model(&self) -> &M {
        &self.model
    }

    /// Ends the training and returns the replica.
    pub fn into_model(self) -> M {
        self.model
    }

    /// The number of steps that have been taken. One that failed does not count.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The learning rate of the next step.
    pub fn learning_rate(&self) -> f64 {
        self.config.learning_rate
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
        let averaged = self.average(ranks.as_mut(), objective, micro_batches, observer);
        if averaged.is_ok() || ranks.size() == 1 {
            self.ranks = Some(ranks);
        }
        // From here on all ranks hold the same numbers, so they fail or go on together.
        let (loss, gradients) = averaged?;
        observer.averaged(loss, &gradients);
        let gradient_norm = gradients.global_norm()?;
        // The 1e-6 is torch's.
        let clip =
            self.config.clip_norm.map(|limit| limit / (gradient_norm + 1e-6)).filter(|&factor| factor < 1.0);
        self.update(gradients, clip);
        self.steps += 1;
        Ok(Step { loss, gradient_norm })
    }

    /// What the next update would make of the parameter `name`, if it had this `weight` and this clipped
    /// `gradient`. With zeros for the gradient, this is what weight decay and old momentum do alone.
    pub fn preview(&self, name: &str, weight: &AnyTensor, gradient: &AnyTensor) -> AnyTensor {
        self.updated(weight, gradient.without_autodiff(), self.states.get(name).cloned()).0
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

        let leaves = trainable(&self.model);
        let (mut loss_share, mut gradients) = (0.0, Gradients::default());
        for (index, (batch, weight)) in micro_batches.iter().zip(weights).enumerate() {
            let rng = self.config.rng(self.steps, self.rank, index);
            let loss = evaluate(objective, &self.model, batch, rng, &self.device)?;
            observer.loss(&loss);
            let share = weight / total_weight;
            gradients.accumulate(loss.clone() * share, &leaves);
            loss_share += share * loss.into_scalar::<f64>();
        }
        observer.local_gradients(&gradients);

        if !self.buffers.is_empty() {
            // Burn leaves a forward pass's statistics pending until `valid` or the same thread's next pass.
            drop(self.model.valid());
            self.model = sync::broadcast(ranks, self.model.clone(), |name| self.buffers.contains(name))?;
        }
        Ok((sync::total(ranks, loss_share)?, sync::sum_gradients(ranks, gradients, &leaves)?))
    }

    fn update(&mut self, mut gradients: Gradients, clip: Option<f64>) {
        self.model = params::map(self.model.clone(), |name, weight| {
            let gradient =
                clip.into_iter().fold(gradients.0.remove(name)?, |gradient, factor| gradient * factor);
            let state = self.states.remove(name);
            let (updated, state) = self.updated(weight, gradient, state);
            self.states.extend(state.map(|state| (name.to_owned(), state)));
            Some(updated.in_place_of(weight))
        });
    }

    fn updated(
        &self,
        weight: &AnyTensor,
        gradient: AnyTensor,
        state: Option<State>,
    ) -> (AnyTensor, Option<State>) {
        let learning_rate = self.config.learning_rate;
        self.config.optimizer.rule().update(Update {
            weight: weight.without_autodiff(),
            gradient,
            state,
            learning_rate,
        })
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

fn trainable<M: Module>(model: &M) -> BTreeMap<String, AnyTensor> {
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
