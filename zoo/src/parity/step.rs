//! The loss that every case has, and one step on it.

use std::cell::RefCell;

use burn::module::Module;
use burn::tensor::{Tensor, TensorData};
use gradzoo_ops::{AnyTensor, Rng};
use gradzoo_training::{Gradients, LossError, Objective, StepObserver, TrainError, Trainer};

use super::compare::Named;
use super::inputs::Inputs;
use crate::ZooError;

/// What a forward pass returns, under the names that the case gives them. The first goes into the loss.
pub(super) struct Outputs(pub(super) Vec<Named>);

impl Outputs {
    pub(super) fn new(output: impl Into<AnyTensor>) -> Self {
        Self(vec![("output".to_owned(), output.into())])
    }

    pub(super) fn with(mut self, name: &str, value: impl Into<AnyTensor>) -> Self {
        self.0.push((format!("output.{name}"), value.into()));
        self
    }
}

pub(super) type Forward<'a, M> = &'a dyn Fn(&M) -> Result<Outputs, ZooError>;

/// The loss of every case: the mean squared error of `output` against the input `target`.
pub(super) struct MeanSquaredError<'a, M> {
    pub(super) inputs: &'a Inputs,
    forward: Forward<'a, M>,
    /// Those of the last pass.
    pub(super) outputs: RefCell<Vec<Named>>,
}

impl<'a, M> MeanSquaredError<'a, M> {
    pub(super) fn new(inputs: &'a Inputs, forward: Forward<'a, M>) -> Self {
        Self { inputs, forward, outputs: RefCell::default() }
    }

    pub(super) fn row(&self, values: &[f64]) -> AnyTensor {
        AnyTensor::from_data(TensorData::new(values.to_vec(), [values.len()]), &self.inputs.device)
    }
}

impl<M> Objective<M> for MeanSquaredError<'_, M> {
    type Batch = ();

    fn loss(&self, model: &M, _: &(), _: &mut Rng) -> Result<Tensor<1>, LossError> {
        let Outputs(outputs) = (self.forward)(model)?;
        let output = outputs[0].1.clone();
        self.outputs.replace(outputs);
        let target = self.inputs.target(&output.shape())?;
        Ok((output.flatten() - target.flatten()).square().mean())
    }

    fn draws_from_burn(&self) -> bool {
        false
    }
}

/// Takes one step. Gradients that it refuses are still there to be compared.
pub(super) fn step<M: Module>(
    trainer: &mut Trainer<M>,
    objective: &impl Objective<M, Batch = ()>,
) -> Result<Seen, TrainError> {
    let mut seen = Seen::default();
    match trainer.step_observed(objective, &[()], &mut seen) {
        Ok(_) | Err(TrainError::NoGradients | TrainError::NonFinite(_)) => Ok(seen),
        Err(error) => Err(error),
    }
}

/// What a step measured before its update.
#[derive(Default)]
pub(super) struct Seen {
    pub(super) loss: f64,
    pub(super) gradients: Gradients,
}

impl StepObserver for Seen {
    fn averaged(&mut self, loss: f64, gradients: &Gradients) {
        self.loss = loss;
        self.gradients = gradients.clone();
    }
}
