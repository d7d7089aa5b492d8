//! The last stage of a step: from the averaged gradients to new weights.

use std::collections::HashMap;

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_ops::{AnyTensor, Pattern, devices, params};

use crate::optimizer::{State, Update};
use crate::prodigy::{Estimate, ProdigyStep};
use crate::trainer::trainable;
use crate::{Gradients, Optimizer, StepConfig, StepObserver, TrainError, Trainer, sync};

/// How the parameters of a group are updated.
#[derive(Clone)]
pub(crate) struct Treatment {
    optimizer: Optimizer,
    share_of_rate: f64,
}

/// For each trainable parameter of `model` that is in a group.
pub(crate) fn treatments<M: Module>(
    config: &StepConfig,
    model: &M,
) -> Result<HashMap<String, Treatment>, TrainError> {
    let mut treatments = HashMap::new();
    for group in &config.groups {
        let treatment =
            Treatment { optimizer: config.optimizer_of(group)?, share_of_rate: group.share_of_rate };
        let (pattern, before) = (Pattern::new(&group.pattern)?, treatments.len());
        for name in trainable(model).into_keys().filter(|name| pattern.matches(name)) {
            treatments.entry(name).or_insert_with(|| treatment.clone());
        }
        if treatments.len() == before {
            return Err(TrainError::NoMatch(group.pattern.clone()));
        }
    }
    Ok(treatments)
}

impl<M: Module> Trainer<M> {
    /// What the next update would make of the parameter `name`, if it had this `weight` and this clipped
    /// `gradient`. With zeros for the gradient, this is what weight decay and old momentum do alone.
    pub fn preview(&self, name: &str, weight: &AnyTensor, gradient: &AnyTensor) -> AnyTensor {
        let state = self.states.get(name).cloned();
        self.updated(name, weight, gradient.without_autodiff(), state, self.estimate.distance).0
    }

    /// What the optimizer makes of a new parameter with this `weight`, after each of some `steps` with one `gradient`.
    pub fn rehearse(&self, weight: &AnyTensor, gradient: &AnyTensor, steps: usize) -> Vec<AnyTensor> {
        let (mut weights, mut state) = (Vec::new(), None);
        for _ in 0..steps {
            let latest = weights.last().unwrap_or(weight);
            let (updated, next) =
                self.updated("", latest, gradient.without_autodiff(), state, self.estimate.distance);
            weights.push(updated);
            state = next;
        }
        weights
    }

    pub(crate) fn update(
        &mut self,
        mut gradients: Gradients,
        clip: Option<f64>,
        observer: &mut dyn StepObserver,
    ) -> Result<(), TrainError> {
        let clipped = |gradient: AnyTensor| match clip {
            Some(factor) => gradient * factor,
            None => gradient,
        };
        let Some(estimate) = self.next_estimate(&gradients, clipped)? else { return Ok(()) };
        self.model = params::map(self.model.clone(), |name, weight| {
            let gradient = clipped(gradients.0.remove(name)?);
            let state = self.states.remove(name);
            let (updated, state) = self.updated(name, weight, gradient, state, estimate.distance);
            self.states.extend(state.map(|state| (name.to_owned(), state)));
            observer.updated(name, &weight.without_autodiff(), &updated);
            Some(updated.in_place_of(weight))
        });
        self.estimate = estimate;
        Ok(())
    }

    /// Prodigy's, or nothing if it leaves this step out. Under any other optimizer it stays as it is.
    fn next_estimate(
        &mut self,
        gradients: &Gradients,
        clipped: impl Fn(AnyTensor) -> AnyTensor,
    ) -> Result<Option<Estimate>, TrainError> {
        let (estimate, rate) = (self.estimate, self.config.learning_rate);
        let Some(settings) = self.config.optimizer.prodigy() else { return Ok(Some(estimate)) };
        let step = ProdigyStep { settings, estimate, next_distance: estimate.distance };
        let (weights, mut measures) = (trainable(&self.model), Vec::new());
        for (name, gradient) in gradients.iter() {
            measures.push(step.measure(
                rate,
                &weights[name],
                clipped(gradient.clone()),
                self.states.get(name),
            ));
        }
        let mut totals = [0.0; 2];
        for (index, measure) in Tensor::cat(measures, 0).into_data().iter::<f64>().enumerate() {
            totals[index % 2] += measure;
        }
        // A GPU adds in no fixed order, so all ranks take the first one's sums.
        if let Some(ranks) = &mut self.ranks {
            for total in &mut totals {
                let own = if ranks.rank() == 0 { *total } else { 0.0 };
                *total = sync::total(ranks.as_mut(), own)?;
            }
        }
        Ok(step.next(rate, totals))
    }

    fn updated(
        &self,
        name: &str,
        weight: &AnyTensor,
        gradient: AnyTensor,
        state: Option<State>,
        next_distance: f64,
    ) -> (AnyTensor, Option<State>) {
        let (optimizer, learning_rate) = match self.treatments.get(name) {
            Some(own) => (&own.optimizer, own.share_of_rate * self.config.learning_rate),
            None => (&self.config.optimizer, self.config.learning_rate),
        };
        // On a GPU too, equal inputs must give equal bits: on every rank, and in a preview.
        devices::separate(&self.device);
        let update = Update { weight: weight.without_autodiff(), gradient, state, learning_rate };
        let updated = optimizer.rule(self.estimate, next_distance).update(update);
        devices::separate(&self.device);
        updated
    }
}
