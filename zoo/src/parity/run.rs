//! Running a case through the training step.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use burn::module::Module;
use gradzoo_checkpointing::observe;
use gradzoo_ops::{Rng, params};
use gradzoo_training::{StepConfig, Techniques, Trainer};

use super::adamw;
use super::compare::{Comparison, Expected, Named};
use super::inputs::Inputs;
use super::step::{Forward, MeanSquaredError, step};
use crate::ZooError;
use crate::case::Case;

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
    let expected = Expected::open(&case.root.join("expected.safetensors"))?;
    let no_grad = case.json.require::<BTreeSet<String>>("no_grad", "a list of tensor names")?;
    let objective = MeanSquaredError::new(inputs, forward);
    let mut comparisons = first_step(&model, &objective, values, &expected, &no_grad)?;

    let settings = "`lr`, `betas`, `eps`, `weight_decay` and `steps`, from 1 to 255";
    if let Some(settings) = case.json.get::<adamw::Settings>("adamw", settings)? {
        let steps = Expected::open(&case.root.join("expected.adamw.safetensors"))?;
        comparisons.extend(adamw::compare(&model, &objective, &settings, &expected, &steps)?);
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
    first_step(model, &MeanSquaredError::new(inputs, forward), Vec::new(), expected, no_grad)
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
    let seen = step(&mut Trainer::new(&model, &objective.inputs.device, StepConfig::new())?, objective)?;

    let loss = ("loss".to_owned(), objective.row(&[seen.loss]));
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
