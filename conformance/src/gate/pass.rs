//! The loss and the gradients of some micro-batches, each run in turn on one thread.

use std::collections::HashMap;

use burn::tensor::DType;
use gradzoo_ops::{AnyTensor, params, stats, widened};
use gradzoo_training::{TrainError, evaluate};

use super::context::{Context, Draw};
use crate::Subject;

/// One parameter's gradient, and where it came from.
pub(super) struct Gradient {
    pub(super) value: AnyTensor,
    /// The micro-batches that gave it something other than zero.
    pub(super) hits: usize,
    /// Whether each rank's batches gave it anything.
    pub(super) ranks: Vec<bool>,
}

#[derive(Default)]
pub(super) struct Pass {
    pub(super) loss: f64,
    pub(super) loss_size: f64,
    pub(super) gradients: HashMap<String, Gradient>,
}

impl Pass {
    /// The backward passes are of the loss times this `factor`, which is divided out again.
    pub(super) fn run<S: Subject>(
        context: &Context<'_, S>,
        model: &S::Model,
        batches: &[Vec<Draw<S::Batch>>],
        loss_scale: Option<f64>,
        factor: f64,
    ) -> Result<Self, TrainError> {
        let (objective, device) = (context.subject, &context.plain_device());
        let total: f64 = batches.iter().flatten().map(|(batch, _)| objective.weight(batch)).sum();
        let scale = factor * loss_scale.unwrap_or(1.0);
        let (mut pass, mut leaves) = (Self::default(), params::values(model));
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

    fn add(&mut self, name: &str, term: AnyTensor, rank: usize, ranks: usize) {
        let hit = usize::from(stats::norm(&term) > 0.0);
        let mut gradient = match self.gradients.remove(name) {
            Some(earlier) => {
                Gradient { value: earlier.value + term, hits: earlier.hits + hit, ranks: earlier.ranks }
            }
            None => Gradient { value: term, hits: hit, ranks: vec![false; ranks] },
        };
        gradient.ranks[rank] = true;
        self.gradients.insert(name.to_owned(), gradient);
    }
}
