//! What can still be seen of dropout and the like when no two passes get the same mask.
//!
//! Any mask will do to show that the loss reaches a parameter, and that the gradient is finite.

use std::collections::HashMap;
use std::sync::Arc;

use gradzoo_ops::{params, stats};
use gradzoo_training::TrainError;
use gradzoo_verdicts::observation::Signal;

use super::context::Context;
use super::pass::Gradient;
use super::reference::look;
use super::shared::Evidence;
use crate::Subject;

const LEAST_BATCHES: usize = 4;
/// For a parameter that none has reached yet. They find a layer that is dropped nine times in ten.
const MOST_BATCHES: usize = 128;

/// Runs each batch with the random layers and without, and names the parameters that only they harm.
pub(super) fn check<S: Subject>(context: Context<'_, S>, primed: &S::Model) -> Result<Evidence, TrainError> {
    let (wide, with) = context.widened(primed);
    let without = params::without_random_layers(with.clone());
    let mut lost: HashMap<_, _> =
        context.scope.expected().map(|param| (param.name.clone(), Signal::Absent)).collect();
    let mut broken = HashMap::new();
    for batch in 0..MOST_BATCHES {
        if batch >= LEAST_BATCHES && lost.is_empty() {
            break;
        }
        let context = wide.with_other_data(&format!("random layers {batch}"));
        let [with, without] = [&with, &without].map(|model| look(&context, model, context.first_draw(None)));
        let (with, without) = (with?, without?);
        lost.retain(|name, best| {
            *best = signal(with.get(name)).max(*best);
            *best < Signal::Real && signal(without.get(name)) == Signal::Real
        });
        let not_finite = with.iter().filter(|(_, gradient)| signal(Some(gradient)) == Signal::NonFinite);
        broken.extend(not_finite.map(|(name, _)| (name.clone(), Signal::NonFinite)));
    }
    Ok(Arc::new(move |judge| {
        for (name, &signal) in lost.iter().chain(&broken) {
            judge.learn(name, |facts| facts.with_random_layers = Some(signal));
        }
    }))
}

fn signal(gradient: Option<&Gradient>) -> Signal {
    match gradient.map(|gradient| stats::norm(&gradient.value)) {
        None => Signal::Absent,
        Some(0.0) => Signal::Zero,
        Some(norm) if norm.is_finite() => Signal::Real,
        Some(_) => Signal::NonFinite,
    }
}
