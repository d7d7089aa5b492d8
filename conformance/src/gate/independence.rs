//! Gives one part of a batch other data, and measures which parts of the output change.

use std::sync::Arc;

use burn::module::Module;
use gradzoo_training::TrainError;
use gradzoo_verdicts::Judge;
use gradzoo_verdicts::facts::Leak;

use super::Stop;
use super::context::Context;
use super::shared::{Evidence, unchecked};
use crate::request::{Part, Redraw};
use crate::{Subject, tensors};

const FROM_THE_REQUEST: &str =
    "inputs from the request's `normal` or `indices`, with the samples in the first dimension";

/// The model as for inference, so that batch norm passes, with its output for one batch.
struct Probe<'a, S: Subject> {
    context: Context<'a, S>,
    model: S::Model,
    plain: Output,
}

struct Output {
    values: Vec<f64>,
    shape: Vec<usize>,
    /// The first dimension of the first input that the batch drew.
    input_rows: Option<usize>,
}

pub(super) fn of_samples<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    judge: &Judge,
) -> Result<Evidence, Stop> {
    let declared = context.checker.samples;
    if declared.is_none() && !context.subject.has_output() {
        return Ok(unchecked("that the samples of a batch are independent"));
    }
    // An error would hide the findings of a model that is at fault, and nobody has asked for a check that is inferred.
    let refuse = |expected, found: String| match declared {
        Some(_) if judge.is_clean() => {
            Err(TrainError::setting("independent samples", expected, found).into())
        }
        _ => Ok(unchecked(
            "that the samples are independent, since the output does not follow two or more of them",
        )),
    };
    let probe = Probe::new(context, primed)?;
    let samples = declared.or(probe.plain.input_rows).unwrap_or(0);
    if samples < 2 {
        return refuse("a batch of 2 or more", samples.to_string());
    }
    if !probe.plain.shape[0].is_multiple_of(samples) {
        let found = format!("the shape {:?}", probe.plain.shape);
        return refuse("an output with the samples in its first dimension", found);
    }
    let mut leaks = Vec::new();
    let mut deaf = None;
    for sample in 0..samples {
        let changes =
            probe.changes(Part::Sample { sample, samples }, samples, probe.plain.values.len() / samples)?;
        leaks.extend(probe.worst(None, sample, &changes, |other| other != sample));
        deaf = deaf.or((changes[sample] == 0.0).then_some(sample));
    }
    match deaf.filter(|_| leaks.iter().all(|leak| leak.change == 0.0)) {
        Some(sample) => {
            refuse(FROM_THE_REQUEST, format!("that other data for sample {sample} changes nothing"))
        }
        None => Ok(evidence(leaks)),
    }
}

pub(super) fn of_positions<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    judge: &Judge,
) -> Result<Evidence, Stop> {
    let Some(axis) = context.checker.causal_axis else {
        return Ok(evidence(Vec::new()));
    };
    let probe = Probe::new(context, primed)?;
    let shape = &probe.plain.shape;
    let Some(&length) = shape.get(axis).filter(|&&length| length >= 2) else {
        let expected = "an output with 2 or more positions on that axis";
        return Err(TrainError::setting("the causal axis", expected, format!("the shape {shape:?}")).into());
    };
    let (mut leaks, mut has_changed) = (Vec::new(), false);
    for position in 1..length {
        let changes = probe.changes(
            Part::From { axis, position, length },
            length,
            shape[axis + 1..].iter().product(),
        )?;
        leaks.extend(probe.worst(Some(axis), position, &changes, |other| other < position));
        has_changed |= changes.iter().any(|&change| change > 0.0);
    }
    if has_changed {
        Ok(evidence(leaks))
    } else if judge.is_clean() {
        let expected = "inputs from the request's `normal` or `indices`, with the positions on that axis";
        Err(TrainError::setting("the causal axis", expected, "that other data there changes nothing").into())
    } else {
        Ok(unchecked("the causal axis, since the output does not follow the input"))
    }
}

fn evidence(leaks: Vec<Leak>) -> Evidence {
    Arc::new(move |judge| judge.run_facts().leaks.extend(&leaks))
}

impl<'a, S: Subject> Probe<'a, S> {
    fn new(context: Context<'a, S>, primed: &S::Model) -> Result<Self, Stop> {
        let (context, model) = context.widened(primed);
        let model = model.valid();
        let plain = output(&context, &model, None)?;
        if plain.values.iter().any(|value| value.is_nan()) {
            let detail = "the output has a NaN when the model runs as for inference";
            return Err(Stop::Fail(crate::Finding::of_cell(crate::Verdict::NonFinite, detail)));
        }
        Ok(Self { context, model, plain })
    }

    /// The relative change of each of `count` slices when `part` gets other data. The slices take turns in the
    /// output, each for a `run` of values.
    fn changes(&self, part: Part, count: usize, run: usize) -> Result<Vec<f64>, TrainError> {
        let other = output(&self.context, &self.model, Some(part))?;
        // A masked logit is huge or infinite, and the same on both sides.
        let moving =
            self.plain.values.iter().zip(&other.values).filter(|(was, now)| was != now && was.is_finite());
        let largest = moving.fold(0.0, |largest, (was, _)| was.abs().max(largest));
        let mut squares = vec![[0.0; 2]; count];
        for (at, (was, now)) in self.plain.values.iter().zip(&other.values).enumerate() {
            let [change, size] = &mut squares[at / run % count];
            *change += if was == now { 0.0 } else { (now - was).powi(2) };
            *size += was.abs().min(largest).powi(2);
        }
        Ok(squares
            .into_iter()
            .map(|[change, size]| if change == 0.0 { 0.0 } else { (change / size).sqrt() })
            .collect())
    }

    /// The largest of the `changes` that are `forbidden`.
    fn worst(
        &self,
        causal_axis: Option<usize>,
        from: usize,
        changes: &[f64],
        forbidden: impl Fn(usize) -> bool,
    ) -> Option<Leak> {
        let to = (0..changes.len())
            .filter(|&to| forbidden(to))
            .max_by(|&a, &b| changes[a].total_cmp(&changes[b]))?;
        // It is not bit for bit, since a kernel may scale by the whole batch's maximum.
        Some(Leak { causal_axis, from, to, change: changes[to], rounding: self.context.tolerances().forward })
    }
}

fn output<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    part: Option<Part>,
) -> Result<Output, TrainError> {
    let rng = context.checker.rng("independence");
    let mut request = context.request(&rng, context.checker.device());
    request.redraw = part.map(|part| Redraw { part, rng: rng.fork("other data") });
    let output = context.output(model, &context.batch(&rng, &mut request), &rng)?;
    Ok(Output { values: tensors::values(&output), shape: output.shape(), input_rows: request.first_rows })
}
