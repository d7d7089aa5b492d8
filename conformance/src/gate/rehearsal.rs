//! What the optimizer does with made-up gradients.
//!
//! A real gradient may have too few elements to show that an update goes to the wrong ones. An optimizer sees only a
//! tensor's shape, so each shape is tried with enough random gradients, each against its negative.

use std::sync::Arc;

use gradzoo_ops::AnyTensor;
use gradzoo_training::Trainer;
use gradzoo_verdicts::names::grouped;
use gradzoo_verdicts::observation::Agreement;

use super::context::Context;
use super::shared::Evidence;
use crate::Subject;
use crate::tensors::some_values;

/// The optimizer's state shows from the second on.
const STEPS: usize = 3;
/// With this many elements, a score that is a half by chance stays below three quarters.
const ELEMENTS: usize = 256;
const MOST_DRAWS: usize = 64;

pub(super) fn check<S: Subject>(context: &Context<'_, S>, trainer: &Trainer<S::Model>) -> Evidence {
    let mut scores = Vec::new();
    for (shape, params) in grouped(context.scope.expected(), |param| &param.shape) {
        let names: Vec<_> = params.iter().map(|param| param.name.clone()).collect();
        scores.push((names, rehearse(context, trainer, shape)));
    }
    Arc::new(move |judge| {
        for (names, rehearsal) in &scores {
            for name in names {
                judge.learn(name, |facts| {
                    facts.rehearsal.clone_from(&rehearsal.scores);
                    facts.rehearsed_share = Some(rehearsal.moved_share);
                });
            }
        }
    })
}

struct Rehearsal {
    /// For each step.
    scores: Vec<Option<f64>>,
    /// Of the elements, in the step that moves most.
    moved_share: f64,
}

fn rehearse<S: Subject>(context: &Context<'_, S>, trainer: &Trainer<S::Model>, shape: &[usize]) -> Rehearsal {
    context.beat();
    let (mut rng, device) = (context.checker.rng("rehearsal"), context.checker.device());
    let elements: usize = shape.iter().product();
    let mut pairs = vec![Vec::new(); STEPS];
    for _ in 0..ELEMENTS.div_ceil(elements.max(1)).min(MOST_DRAWS) {
        let (weight, gradient) = (rng.normal(shape, 0.1, device), rng.normal(shape, 0.1, device));
        let path = |gradient: &AnyTensor| {
            trainer.rehearse(&weight, gradient, STEPS).into_iter().map(|own| some_values(&own))
        };
        let gradient_values = some_values(&gradient);
        // The gap between the two paths is what the gradient did, without weight decay.
        let mut last_gap = vec![0.0; gradient_values.len()];
        for (step, (with, against)) in path(&gradient).zip(path(&(gradient.clone() * -1.0))).enumerate() {
            for (at, &element) in gradient_values.iter().enumerate() {
                let gap = with[at] - against[at];
                pairs[step].push((element, gap - last_gap[at]));
                last_gap[at] = gap;
            }
        }
    }
    let moved_share = |step: &Vec<(f64, f64)>| {
        step.iter().filter(|(_, update)| *update != 0.0).count() as f64 / step.len() as f64
    };
    Rehearsal {
        moved_share: pairs.iter().map(moved_share).fold(0.0, f64::max),
        scores: pairs
            .into_iter()
            .map(|pairs| Agreement::of(pairs).map(|agreement| agreement.score))
            .collect(),
    }
}
