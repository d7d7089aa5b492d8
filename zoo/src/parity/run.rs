//! Running a case through the training step.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use burn::module::Module;
use burn::tensor::{Tensor, TensorData};
use gradzoo_checkpointing::observe;
use gradzoo_ops::{AnyTensor, Rng, params};
use gradzoo_training::{
    AdamW, Gradients, LossError, Objective, StepConfig, StepObserver, Techniques, TrainError, Trainer,
};
use serde::Deserialize;

use super::compare::{Comparison, Expected, Named};
use super::inputs::Inputs;
use crate::ZooError;
use crate::case::Case;

/// What a forward pass returns, under the names that the case gives them. The first goes into the loss.
pub(super) struct Outputs(Vec<Named>);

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

#[derive(Deserialize)]
struct AdamWSettings {
    lr: f64,
    betas: (f32, f32),
    eps: f32,
    weight_decay: f32,
    steps: std::num::NonZeroU8,
    gradient_clipping: Option<f64>,
}

pub(super) fn compare<M: Module>(
    case: &Case,
    inputs: &Inputs,
    mut model: M,
    forward: Forward<'_, M>,
) -> Result<Vec<Comparison>, ZooError> {
    let mut values = Vec::new();
    let adapters = case.adapters()?;
    if !adapters.is_empty() {
        let techniques = adapters.into_values().fold(Techniques::new(), Techniques::adapters);
        model = techniques.apply(model, &Rng::new(0))?;
        let base = gradzoo_lora::remove(model.clone())?;
        values.push(("output.without_adapter".to_owned(), forward(&base)?.0.swap_remove(0).1));
    }
    let expected = Expected::open(&case.root.join("expected.safetensors"), &inputs.device)?;
    let no_grad = case.json.require::<BTreeSet<String>>("no_grad", "a list of tensor names")?;
    let objective = MeanSquaredError { inputs, forward, outputs: RefCell::default() };
    let mut comparisons = first_step(&model, &objective, values, &expected, &no_grad)?;

    let settings = "`lr`, `betas`, `eps`, `weight_decay` and `steps`, from 1 to 255";
    if let Some(settings) = case.json.get::<AdamWSettings>("adamw", settings)? {
        let expected = Expected::open(&case.root.join("expected.adamw.safetensors"), &inputs.device)?;
        comparisons.extend(optimize(&model, &objective, &settings, &expected)?);
    }
    Ok(comparisons)
}

/// Compares one step with another file of expectations than the case's main one.
pub(super) fn compare_step<M: Module>(
    inputs: &Inputs,
    model: &M,
    forward: Forward<'_, M>,
    expected: &Expected,
    no_grad: &BTreeSet<String>,
) -> Result<Vec<Comparison>, ZooError> {
    first_step(
        model,
        &MeanSquaredError { inputs, forward, outputs: RefCell::default() },
        Vec::new(),
        expected,
        no_grad,
    )
}

/// The model with all of its blocks observed, and a function that takes what they have returned.
pub(super) fn traced<M: Module>(model: M, prefix: &'static str) -> (M, impl FnOnce() -> Vec<Named>) {
    let traces = Arc::new(Mutex::new(Vec::new()));
    let sink = traces.clone();
    let model = observe(model, move |path, outputs| {
        let trace =
            outputs.first().map(|output| (format!("trace.{prefix}{path}"), output.without_autodiff()));
        sink.lock().unwrap_or_else(PoisonError::into_inner).extend(trace);
    });
    (model, move || std::mem::take(&mut *traces.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// Compares the traces, the outputs, the loss and the gradients of one step. `values` has further outputs.
fn first_step<M: Module>(
    model: &M,
    objective: &MeanSquaredError<'_, M>,
    values: Vec<Named>,
    expected: &Expected,
    no_grad: &BTreeSet<String>,
) -> Result<Vec<Comparison>, ZooError> {
    let (model, traces) = traced(model.clone(), "");
    let mut seen = Seen::default();
    objective.step(&mut Trainer::new(&model, &objective.inputs.device, StepConfig::new())?, &mut seen)?;

    let loss = ("loss".to_owned(), objective.row(&seen.losses));
    let values: Vec<_> =
        traces().into_iter().chain(objective.outputs.take()).chain(values).chain([loss]).collect();
    let trainable = params::values(&model).into_iter().filter(|(_, value)| value.is_trainable());
    let trainable = trainable.map(|(name, _)| name).collect();
    Ok([
        expected.values(&values, &["output", "loss"])?,
        expected.gradients(&seen.gradients, &trainable, no_grad)?,
    ]
    .concat())
}

/// Compares the losses and the weights of several steps on the same batch.
fn optimize<M: Module>(
    model: &M,
    objective: &MeanSquaredError<'_, M>,
    settings: &AdamWSettings,
    expected: &Expected,
) -> Result<Vec<Comparison>, ZooError> {
    let adamw = AdamW::new()
        .betas(settings.betas.0, settings.betas.1)
        .epsilon(settings.eps)
        .weight_decay(settings.weight_decay);
    let config = StepConfig::new().optimizer(adamw).learning_rate(settings.lr);
    let config = settings.gradient_clipping.into_iter().fold(config, StepConfig::clip_norm);
    let mut trainer = Trainer::new(model, &objective.inputs.device, config)?;
    let (mut seen, mut weights) = (Seen::default(), Vec::new());
    for _ in 0..settings.steps.get() {
        objective.step(&mut trainer, &mut seen)?;
        weights.push(params::values(trainer.model()));
    }
    Ok(expected.steps(&params::values(model), &weights, objective.row(&seen.losses))?)
}

/// The loss of every case: the mean squared error of `output` against the input `target`.
struct MeanSquaredError<'a, M> {
    inputs: &'a Inputs,
    forward: Forward<'a, M>,
    /// Those of the last pass.
    outputs: RefCell<Vec<Named>>,
}

impl<M: Module> MeanSquaredError<'_, M> {
    /// Gradients that the step refuses are still there to be compared.
    fn step(&self, trainer: &mut Trainer<M>, seen: &mut Seen) -> Result<(), TrainError> {
        match trainer.step_observed(self, &[()], seen) {
            Ok(_) | Err(TrainError::NoGradients | TrainError::NonFinite(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn row(&self, values: &[f64]) -> AnyTensor {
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

#[derive(Default)]
struct Seen {
    losses: Vec<f64>,
    gradients: Gradients,
}

impl StepObserver for Seen {
    fn averaged(&mut self, loss: f64, gradients: &Gradients) {
        self.losses.push(loss);
        self.gradients = gradients.clone();
    }
}
