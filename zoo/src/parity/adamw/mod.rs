//! Comparing the steps of AdamW.
//!
//! Adam divides each element's gradient by that element's own size. For an element near zero, an error far below the
//! gradient tolerance therefore changes the whole update, or turns it round. So the first step takes the case's own
//! gradients. The case has none for the later steps, where such elements count less.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::num::NonZeroU8;

use burn::module::Module;
use burn::tensor::{Device, Tensor, TensorData};
use gradzoo_ops::files::FileError;
use gradzoo_ops::{AnyTensor, Rng, params};
use gradzoo_training::{AdamW, Gradients, LossError, Objective, StepConfig, Trainer};
use serde::Deserialize;

use super::compare::{Comparison, DISPLACEMENT, Expected, GRADIENT, Stepped};
use super::step::{MeanSquaredError, step};
use crate::ZooError;

/// A case's `adamw`.
#[derive(Deserialize)]
pub(super) struct Settings {
    lr: f64,
    betas: (f32, f32),
    eps: f32,
    weight_decay: f32,
    steps: NonZeroU8,
    gradient_clipping: Option<f64>,
}

impl Settings {
    fn step_config(&self) -> StepConfig {
        let adamw =
            AdamW::new().betas(self.betas.0, self.betas.1).epsilon(self.eps).weight_decay(self.weight_decay);
        let config = StepConfig::new().optimizer(adamw).learning_rate(self.lr);
        match self.gradient_clipping {
            Some(limit) => config.clip_norm(limit),
            None => config,
        }
    }
}

/// Compares the losses and the weights of several steps on the same batch with those in `steps`.
///
/// The file `first_step` has the gradients at the start.
pub(super) fn compare<M: Module>(
    model: &M,
    objective: &MeanSquaredError<'_, M>,
    settings: &Settings,
    first_step: &Expected,
    steps: &Expected,
) -> Result<Vec<Comparison>, ZooError> {
    let given = GivenGradients::read(model, objective, first_step)?;
    let mut trainer = Trainer::new(model, &objective.inputs.device, settings.step_config())?;
    let mut conditioning = Conditioning::new(settings);
    let mut losses = Vec::new();
    let mut after = Vec::new();
    for number in 1..=settings.steps.get() {
        let is_exact = number == 1;
        let seen = if is_exact { step(&mut trainer, &given)? } else { step(&mut trainer, objective)? };
        conditioning.observe(&seen.gradients, is_exact);
        losses.push(seen.loss);
        after.push(Stepped { weights: params::values(trainer.model()), shares: conditioning.shares() });
    }
    Ok(steps.steps(&params::values(model), &after, objective.row(&losses))?)
}

/// A loss with the value of the model's, and the gradients of the case.
struct GivenGradients<'a, M> {
    objective: &'a MeanSquaredError<'a, M>,
    gradients: BTreeMap<String, AnyTensor>,
}

impl<'a, M: Module> GivenGradients<'a, M> {
    /// A gradient that is missing or has the wrong shape is left out. The comparison of gradients reports it.
    fn read(model: &M, objective: &'a MeanSquaredError<'a, M>, file: &Expected) -> Result<Self, FileError> {
        let mut gradients = BTreeMap::new();
        for (name, weight) in params::values(model) {
            if let Some(gradient) = file.get(&format!("grad.{name}"))?
                && gradient.shape() == weight.shape()
            {
                gradients.insert(name, gradient);
            }
        }
        Ok(Self { objective, gradients })
    }
}

impl<M: Module> Objective<M> for GivenGradients<'_, M> {
    type Batch = ();

    fn loss(&self, model: &M, _: &(), rng: &mut Rng) -> Result<Tensor<1>, LossError> {
        let mut loss = self.objective.loss(model, &(), rng)?.detach();
        for (name, weight) in params::values(model) {
            if let Some(gradient) = self.gradients.get(&name) {
                let gradient = gradient.constant_on(&weight.device()).flatten();
                let zeros = weight.clone().flatten() - weight.constant().flatten();
                loss = loss + (zeros * gradient).sum();
            }
        }
        Ok(loss)
    }

    fn draws_from_burn(&self) -> bool {
        false
    }
}

/// How much each element counts in its tensor's displacement.
///
/// An error in an element's gradient reaches the update divided by Adam's denominator for that element. The element
/// counts in full if a gradient that is off by its tolerance cannot move the update by more than the displacement
/// tolerance. Otherwise it counts less by as much as it could.
struct Conditioning<'a> {
    settings: &'a Settings,
    tensors: BTreeMap<String, Elements>,
}

struct Elements {
    steps: i32,
    second_moments: Vec<f64>,
    /// The least of any step so far.
    shares: Vec<f32>,
}

impl<'a> Conditioning<'a> {
    fn new(settings: &'a Settings) -> Self {
        Self { settings, tensors: BTreeMap::new() }
    }

    /// Takes in one step's gradients. If they are exact, no element counts less for them.
    ///
    /// They are not yet clipped. Clipping scales the error and the denominator alike, but for epsilon.
    fn observe(&mut self, gradients: &Gradients, is_exact: bool) {
        let beta = f64::from(self.settings.betas.1);
        let epsilon = f64::from(self.settings.eps);
        for (name, gradient) in gradients.iter() {
            let squares = Vec::from_iter(gradient.to_data().iter::<f64>().map(|value| value * value));
            let root_mean_square = (squares.iter().sum::<f64>() / squares.len() as f64).sqrt();
            let gradient_error = if is_exact { 0.0 } else { GRADIENT * root_mean_square };

            let elements = self.tensors.entry(name.to_owned()).or_insert_with(|| Elements {
                steps: 0,
                second_moments: vec![0.0; squares.len()],
                shares: vec![1.0; squares.len()],
            });
            elements.steps += 1;
            let bias_correction = 1.0 - beta.powi(elements.steps);
            for (index, square) in squares.into_iter().enumerate() {
                let moment = &mut elements.second_moments[index];
                *moment = beta * *moment + (1.0 - beta) * square;
                let update_error = gradient_error / ((*moment / bias_correction).sqrt() + epsilon);
                if update_error > DISPLACEMENT {
                    let share = (DISPLACEMENT / update_error) as f32;
                    elements.shares[index] = elements.shares[index].min(share);
                }
            }
        }
    }

    fn shares(&self) -> BTreeMap<String, AnyTensor> {
        let mut shares = BTreeMap::new();
        for (name, elements) in &self.tensors {
            let data = TensorData::new(elements.shares.clone(), [elements.shares.len()]);
            shares.insert(name.clone(), AnyTensor::from_data(data, &Device::flex()));
        }
        shares
    }
}
