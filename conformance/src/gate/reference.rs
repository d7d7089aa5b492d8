//! The values that a step should have, worked out without checkpointing, threads or a reducer.
//!
//! Each micro-batch of each rank runs in turn, with the randomness that it has in the step. One large batch
//! would not do, since batch norm gives it other values. None of the trainer's arithmetic is used here.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use burn::tensor::DType;
use gradzoo_ops::{params, stats, widened};
use gradzoo_training::{TrainError, evaluate};
use gradzoo_verdicts::observation::Signal;

use super::context::{Context, Draw};
use super::pass::{Gradient, Pass};
use crate::Subject;

/// Multiplying the loss by one of these changes every rounding of the backward pass. None overflows f16.
const FACTORS: [f64; 4] = [0.75, 0.625, 0.875, 0.5625];
const FEW_ELEMENTS: usize = 8;

pub(super) struct Reference<'a, S: Subject> {
    context: Context<'a, S>,
    model: S::Model,
    /// For each rank.
    batches: Vec<Vec<Draw<S::Batch>>>,
    /// In mixed precision the step's, so that the same gradients underflow.
    loss_scale: Option<f64>,
    pass: Arc<Pass>,
    norms: HashMap<String, f64>,
    noise: BTreeSet<String>,
    /// A gradient below this may be rounding noise.
    noise_level: f64,
    /// The most that each gradient has changed with its rounding.
    rounding: HashMap<String, f64>,
    factors_used: usize,
}

/// What is already known to get only noise.
#[derive(Clone, Copy)]
pub(super) enum Inert<'a> {
    /// These at least, which saves the second pass for them.
    AtLeast(&'a BTreeSet<String>),
    /// These exactly. Half precision is too coarse to tell noise from a small gradient.
    Exactly(&'a BTreeSet<String>),
}

impl<'a, S: Subject> Reference<'a, S> {
    /// The first pass is left out if it is `known`.
    pub(super) fn compute(
        context: Context<'a, S>,
        model: S::Model,
        batches: Vec<Vec<Draw<S::Batch>>>,
        inert: Inert<'_>,
        loss_scale: Option<f64>,
        known: Option<Arc<Pass>>,
    ) -> Result<Self, TrainError> {
        let pass = match known {
            Some(pass) => pass,
            None => Arc::new(run_pass(&context, &model, &batches, loss_scale, 1.0)?),
        };
        let norms: HashMap<_, _> =
            pass.gradients.iter().map(|(name, own)| (name.clone(), stats::norm(&own.value))).collect();
        let squares = norms.values().filter(|norm| norm.is_finite()).map(|norm| norm * norm);
        // If all that trains cancels, the global norm is itself noise. The loss then gives the scale.
        let scale = squares.sum::<f64>().sqrt().max(10.0 * pass.loss_size);
        let mut reference = Self {
            noise_level: context.tolerances().noise_share * scale,
            noise: BTreeSet::new(),
            rounding: HashMap::new(),
            factors_used: 0,
            context,
            model,
            batches,
            loss_scale,
            pass,
            norms,
        };
        match inert {
            Inert::AtLeast(known) => reference.find_noise(known)?,
            Inert::Exactly(names) => {
                (reference.noise, reference.noise_level) = (names.clone(), f64::INFINITY)
            }
        }
        Ok(reference)
    }

    /// Size alone does not tell noise from a small real gradient. Noise also changes with the rounding.
    fn find_noise(&mut self, known: &BTreeSet<String>) -> Result<(), TrainError> {
        let limit = self.context.tolerances().noise_change;
        let mut small = BTreeSet::new();
        self.context.trace.with(|traces| {
            for (name, &norm) in
                self.norms.iter().filter(|(_, norm)| **norm > 0.0 && **norm < self.noise_level)
            {
                let is_far_above_its_noise =
                    traces.noise.get(name).is_some_and(|noise| *noise < 0.1 * limit * norm);
                if !is_far_above_its_noise {
                    small.insert(name.clone());
                }
            }
        });
        for attempt in 0..2 {
            let is_unsettled = |name: &String| {
                // The noise in a few elements may come out the same once.
                let is_short =
                    self.pass.gradients[name].value.shape().iter().product::<usize>() < FEW_ELEMENTS;
                let may_be_luck = attempt == 0 || is_short || self.rounding(name) == 0.0;
                !known.contains(name) && self.rounding(name) <= limit && may_be_luck
            };
            if small.iter().any(is_unsettled) {
                self.measure_rounding()?;
            }
        }
        small.retain(|name| known.contains(name) || self.rounding(name) > limit);
        self.noise = small;
        Ok(())
    }

    /// Runs the passes once more with other rounding. It returns false if it has no other left to try.
    pub(super) fn measure_rounding(&mut self) -> Result<bool, TrainError> {
        let Some(&factor) = FACTORS.get(self.factors_used) else {
            return Ok(false);
        };
        self.factors_used += 1;
        let again = run_pass(&self.context, &self.model, &self.batches, self.loss_scale, factor)?;
        if !self.context.is_same_loss(again.loss, self.pass.loss) {
            self.context.trace.with(|traces| traces.has_varied = true);
            return Ok(false);
        }
        for (name, again) in again.gradients {
            let Some(first) = self.pass.gradients.get(&name) else { continue };
            let change = stats::relative_error(&again.value, &first.value);
            let is_telling =
                first.value.shape().iter().product::<usize>() >= FEW_ELEMENTS || self.factors_used > 1;
            let norm = self.norms[&name];
            let most = self.rounding.entry(name.clone()).or_default();
            *most = if change.is_finite() { most.max(change) } else { *most };
            if is_telling && *most > 0.0 {
                self.context.trace.with(|traces| traces.noise.insert(name, *most * norm));
            }
        }
        Ok(true)
    }

    pub(super) fn rounding(&self, name: &str) -> f64 {
        self.rounding.get(name).copied().unwrap_or(0.0)
    }

    pub(super) fn pass(&self) -> Arc<Pass> {
        self.pass.clone()
    }

    pub(super) fn loss(&self) -> f64 {
        self.pass.loss
    }

    /// The mean size of the micro-batches' losses, which may cancel in the loss.
    pub(super) fn loss_size(&self) -> f64 {
        self.pass.loss_size
    }

    pub(super) fn micro_batches(&self) -> usize {
        self.batches.iter().map(Vec::len).sum()
    }

    pub(super) fn gradient(&self, name: &str) -> Option<&Gradient> {
        self.pass.gradients.get(name)
    }

    pub(super) fn norm(&self, name: &str) -> Option<f64> {
        self.norms.get(name).copied()
    }

    pub(super) fn signal(&self, name: &str) -> Signal {
        self.signal_of(name, self.norm(name))
    }

    /// What a gradient with this `norm` amounts to, for the parameter `name` and the same batches.
    pub(super) fn signal_of(&self, name: &str, norm: Option<f64>) -> Signal {
        let may_be_noise = self.noise.contains(name) || self.norm(name) == Some(0.0);
        match norm {
            None => Signal::Absent,
            Some(0.0) => Signal::Zero,
            Some(norm) if !norm.is_finite() => Signal::NonFinite,
            // Another run's noise is another draw, so it gets some room.
            Some(norm) if may_be_noise && norm <= 10.0 * self.noise_level => Signal::Noise,
            Some(_) => Signal::Real,
        }
    }
}

/// The gradients of one micro-batch, without a step. The model has no checkpoints, and stays as it is.
pub(super) fn look<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    draw: Draw<S::Batch>,
) -> Result<HashMap<String, Gradient>, TrainError> {
    let model = params::replica(model, &context.plain_device());
    Ok(run_pass(context, &model, &[vec![draw]], None, 1.0)?.gradients)
}

/// Runs each micro-batch in turn. The backward passes are of the loss times this `factor`, which is divided out again.
fn run_pass<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    batches: &[Vec<Draw<S::Batch>>],
    loss_scale: Option<f64>,
    factor: f64,
) -> Result<Pass, TrainError> {
    let (objective, device) = (context.subject, &context.plain_device());
    let total: f64 = batches.iter().flatten().map(|(batch, _)| objective.weight(batch)).sum();
    let scale = factor * loss_scale.unwrap_or(1.0);
    let (mut pass, mut leaves) = (Pass::default(), params::values(model));
    leaves.retain(|(_, value)| value.is_trainable());
    for (rank, own) in batches.iter().enumerate() {
        for (batch, rng) in own {
            context.beat();
            let share = objective.weight(batch) / total;
            let loss = evaluate(objective, model, batch, rng.clone(), device)?;
            let value = loss.clone().into_scalar::<f64>();
            pass.loss += share * value;
            pass.loss_size += share * value.abs();
            if !loss.is_tracked() {
                continue;
            }
            let mut found = (widened(loss) * (scale * share)).backward();
            for (name, leaf) in &leaves {
                let Some(mut gradient) = leaf.take_gradient(&mut found) else { continue };
                if loss_scale.is_some() {
                    gradient = gradient.cast(DType::F32);
                }
                if scale != 1.0 {
                    gradient = gradient * scale.recip();
                }
                pass.add(name, gradient, rank, batches.len());
            }
        }
    }
    Ok(pass)
}
