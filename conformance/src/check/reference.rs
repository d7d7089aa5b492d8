//! The values that a step should have, worked out without checkpointing, threads or a reducer.
//!
//! Each micro-batch of each rank runs in turn, with the randomness that it has in the step. One large batch
//! would not do, since batch norm gives it other values. None of the trainer's arithmetic is used here.

use std::collections::{BTreeMap, BTreeSet};

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_ops::{AnyTensor, Rng, params, stats};
use gradzoo_training::{Objective, TrainError, evaluate};

/// A gradient below this share of the global norm may be rounding noise. Small real ones reach down here too.
pub(super) const NOISE_SHARE: f64 = 1e-6;
/// Tripling the loss changes every rounding. A real gradient then moves by at most 4e-5, and noise by over 0.4.
const NOISE_CHANGE: f64 = 0.01;

pub(super) struct Reference {
    pub(super) loss: f64,
    /// The mean size of the micro-batches' losses, which may cancel in `loss`.
    pub(super) loss_size: f64,
    gradients: BTreeMap<String, (AnyTensor, f64)>,
    noise: BTreeSet<String>,
    global_norm: f64,
    /// Whether it is in half precision, where a single tensor's values prove nothing.
    pub(super) is_coarse: bool,
}

/// What is already known to get only noise.
#[derive(Clone, Copy)]
pub(super) enum Inert<'a> {
    /// These at least, which saves the second pass for them.
    AtLeast(&'a dyn Fn(&str) -> bool),
    /// These exactly. Half precision is too coarse to tell noise from a small gradient.
    Exactly(&'a BTreeSet<String>),
}

impl Reference {
    pub(super) fn compute<M: Module, O: Objective<M>>(
        objective: &O,
        model: &M,
        batches: &[(O::Batch, Rng)],
        device: &Device,
        inert: Inert<'_>,
    ) -> Result<Self, TrainError> {
        let pass = Pass::run(objective, model, batches, device, 1.0)?;
        let with_norm =
            |(name, gradient): (String, AnyTensor)| (name, (gradient.clone(), stats::norm(&gradient)));
        let gradients: BTreeMap<_, _> = pass.gradients.into_iter().map(with_norm).collect();
        let finite = gradients.values().map(|(_, norm)| norm).filter(|norm| norm.is_finite());
        let global_norm = finite.map(|norm| norm * norm).sum::<f64>().sqrt();

        let small =
            gradients.iter().filter(|(_, (_, norm))| *norm > 0.0 && *norm < NOISE_SHARE * global_norm);
        let (mut noise, doubtful): (BTreeSet<_>, BTreeSet<_>) = match inert {
            Inert::AtLeast(is_inert) => small.map(|(name, _)| name.clone()).partition(|name| is_inert(name)),
            Inert::Exactly(names) => (names.clone(), BTreeSet::new()),
        };
        if !doubtful.is_empty() {
            let tripled = Pass::run(objective, model, batches, device, 3.0)?.gradients;
            let changes = |name: &String| {
                tripled
                    .get(name)
                    .is_some_and(|again| stats::relative_error(again, &gradients[name].0) > NOISE_CHANGE)
            };
            noise.extend(doubtful.into_iter().filter(changes));
        }
        let is_coarse = matches!(inert, Inert::Exactly(_));
        Ok(Self { loss: pass.loss, loss_size: pass.loss_size, gradients, noise, global_norm, is_coarse })
    }

    pub(super) fn gradient(&self, name: &str) -> Option<&AnyTensor> {
        self.gradients.get(name).map(|(gradient, _)| gradient)
    }

    pub(super) fn is_zero(&self, name: &str) -> bool {
        self.gradients.get(name).is_some_and(|(_, norm)| *norm == 0.0)
    }

    pub(super) fn is_noise(&self, name: &str) -> bool {
        self.noise.contains(name)
    }

    /// The most that another run's noise may be. It is another draw, so it gets some room above the threshold.
    pub(super) fn noise_ceiling(&self) -> f64 {
        if self.is_coarse { f64::INFINITY } else { 10.0 * NOISE_SHARE * self.global_norm }
    }
}

#[derive(Default)]
struct Pass {
    loss: f64,
    loss_size: f64,
    gradients: BTreeMap<String, AnyTensor>,
}

impl Pass {
    /// The loss is multiplied by `scale` before the backward pass, and the gradients are divided by it after.
    fn run<M: Module, O: Objective<M>>(
        objective: &O,
        model: &M,
        batches: &[(O::Batch, Rng)],
        device: &Device,
        scale: f64,
    ) -> Result<Self, TrainError> {
        let total: f64 = batches.iter().map(|(batch, _)| objective.weight(batch)).sum();
        let mut pass = Self::default();
        for (batch, rng) in batches {
            let share = objective.weight(batch) / total;
            let loss = evaluate(objective, model, batch, rng.clone(), device)?;
            let value = loss.clone().into_scalar::<f64>();
            pass.loss += share * value;
            pass.loss_size += share * value.abs();
            if !loss.is_tracked() {
                continue;
            }
            let mut found = (loss * scale).backward();
            for (name, leaf) in params::values(model) {
                if let Some(gradient) = leaf.take_gradient(&mut found) {
                    let terms = pass.gradients.remove(&name).into_iter();
                    pass.gradients
                        .insert(name, terms.fold(gradient * (share / scale), |sum, term| sum + term));
                }
            }
        }
        Ok(pass)
    }
}
