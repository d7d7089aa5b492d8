//! The values that a step should have, worked out without checkpointing, threads or a reducer.
//!
//! Each micro-batch of each rank runs in turn, with the randomness that it has in the step. One large batch
//! would not do, since batch norm gives it other values. None of the trainer's arithmetic is used here.

use std::collections::{BTreeMap, BTreeSet};

use burn::tensor::DType;
use gradzoo_ops::{AnyTensor, params, stats, widened};
use gradzoo_training::{TrainError, evaluate};

use super::context::{Context, Draw};
use super::tolerances::Tolerances;
use crate::Subject;

pub(super) struct Reference {
    pub(super) loss: f64,
    /// The mean size of the micro-batches' losses, which may cancel in `loss`.
    pub(super) loss_size: f64,
    gradients: BTreeMap<String, (AnyTensor, f64)>,
    noise: BTreeSet<String>,
    global_norm: f64,
    /// Whether it is in half precision, where a single tensor's values prove nothing.
    pub(super) is_coarse: bool,
    pub(super) tolerances: Tolerances,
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
    /// In mixed precision it needs the step's `loss_scale`, so that the same gradients underflow.
    pub(super) fn compute<S: Subject>(
        context: &Context<'_, S>,
        model: &S::Model,
        batches: &[Draw<S::Batch>],
        inert: Inert<'_>,
        loss_scale: Option<f64>,
    ) -> Result<Self, TrainError> {
        let tolerances = context.tolerances();
        let pass = Pass::run(context, model, batches, loss_scale.map_or(Scale::Plain(1.0), Scale::Mixed))?;
        let with_norm =
            |(name, gradient): (String, AnyTensor)| (name, (gradient.clone(), stats::norm(&gradient)));
        let gradients: BTreeMap<_, _> = pass.gradients.into_iter().map(with_norm).collect();
        let finite = gradients.values().map(|(_, norm)| norm).filter(|norm| norm.is_finite());
        let global_norm = finite.map(|norm| norm * norm).sum::<f64>().sqrt();

        let small = gradients
            .iter()
            .filter(|(_, (_, norm))| *norm > 0.0 && *norm < tolerances.noise_share * global_norm);
        let (mut noise, doubtful): (BTreeSet<_>, BTreeSet<_>) = match inert {
            Inert::AtLeast(is_inert) => small.map(|(name, _)| name.clone()).partition(|name| is_inert(name)),
            Inert::Exactly(names) => (names.clone(), BTreeSet::new()),
        };
        if !doubtful.is_empty() {
            let tripled = Pass::run(context, model, batches, Scale::Plain(3.0))?.gradients;
            let changes = |name: &String| {
                tripled.get(name).is_some_and(|again| {
                    stats::relative_error(again, &gradients[name].0) > tolerances.noise_change
                })
            };
            noise.extend(doubtful.into_iter().filter(changes));
        }
        let is_coarse = matches!(inert, Inert::Exactly(_));
        Ok(Self {
            loss: pass.loss,
            loss_size: pass.loss_size,
            gradients,
            noise,
            global_norm,
            is_coarse,
            tolerances,
        })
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
        if self.is_coarse { f64::INFINITY } else { 10.0 * self.tolerances.noise_share * self.global_norm }
    }
}

/// What a loss is multiplied by before its backward pass, and its gradients are divided by after.
#[derive(Clone, Copy)]
enum Scale {
    Plain(f64),
    /// The micro-batch's share goes in beforehand too, or f16 would overflow sooner than in the step.
    Mixed(f64),
}

#[derive(Default)]
struct Pass {
    loss: f64,
    loss_size: f64,
    gradients: BTreeMap<String, AnyTensor>,
}

impl Pass {
    fn run<S: Subject>(
        context: &Context<'_, S>,
        model: &S::Model,
        batches: &[Draw<S::Batch>],
        scale: Scale,
    ) -> Result<Self, TrainError> {
        let (objective, device) = (context.subject, &context.plain_device());
        let total: f64 = batches.iter().map(|(batch, _)| objective.weight(batch)).sum();
        let (mut pass, mut leaves) = (Self::default(), params::values(model));
        leaves.retain(|(_, value)| value.is_trainable());
        for (batch, rng) in batches {
            let share = objective.weight(batch) / total;
            let loss = evaluate(objective, model, batch, rng.clone(), device)?;
            let value = loss.clone().into_scalar::<f64>();
            pass.loss += share * value;
            pass.loss_size += share * value.abs();
            if !loss.is_tracked() {
                continue;
            }
            let mut found = match scale {
                Scale::Plain(scale) => (loss * scale).backward(),
                Scale::Mixed(scale) => (widened(loss) * (scale * share)).backward(),
            };
            for (name, leaf) in &leaves {
                if let Some(gradient) = leaf.take_gradient(&mut found) {
                    let gradient = match scale {
                        Scale::Plain(scale) => gradient * (share / scale),
                        Scale::Mixed(scale) => gradient.cast(DType::F32) * scale.recip(),
                    };
                    let terms = pass.gradients.remove(name).into_iter();
                    pass.gradients.insert(name.clone(), terms.fold(gradient, |sum, term| sum + term));
                }
            }
        }
        Ok(pass)
    }
}
