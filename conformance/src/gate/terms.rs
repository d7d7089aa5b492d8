//! Which of the loss's named terms reach each parameter.

use std::collections::HashMap;
use std::sync::Arc;

use gradzoo_ops::{params, stats};
use gradzoo_training::TrainError;

use super::Stop;
use super::context::Context;
use super::shared::Evidence;
use crate::Subject;

/// One batch may miss an expert.
const BATCHES: usize = 16;
/// A gradient below this share of its term's largest is rounding noise, as that of a top-1 gate divided by itself is.
const NOISE_SHARE: f64 = 1e-6;

pub(super) fn check<S: Subject>(context: Context<'_, S>, primed: &S::Model) -> Result<Evidence, Stop> {
    let names = context.subject.terms();
    if names.is_empty() {
        return Ok(Arc::new(|_| {}));
    }
    let (wide, model) = context.widened(primed);
    let mut terms: HashMap<_, Vec<String>> =
        context.scope.expected().map(|param| (param.name.clone(), Vec::new())).collect();
    let mut idle = Vec::new();
    for (index, term) in names.iter().enumerate() {
        let mut norms = HashMap::<String, f64>::new();
        for attempt in 0..context.budget(BATCHES) {
            context.beat();
            let (batch, rng) = wide.with_other_data(&format!("terms {attempt}")).first_draw(None);
            let model = params::replica(&model, &wide.plain_device());
            let value = || context.subject.term(index, &model, &batch, &mut rng.clone());
            let value = context.checker.drawing(context.subject, &rng, value).map_err(TrainError::Loss)?;
            let Some(gradients) = value.is_tracked().then(|| value.backward()) else { continue };
            for (name, leaf) in params::values(&model).into_iter().filter(|(_, leaf)| leaf.is_trainable()) {
                *norms.entry(name).or_default() +=
                    leaf.gradient(&gradients).map_or(0.0, |own| stats::norm(&own));
            }
        }
        let largest = norms.values().copied().fold(0.0, f64::max);
        if largest == 0.0 {
            idle.push(format!("the term `{term}`, which reaches nothing that trains"));
        }
        for (name, _) in norms.into_iter().filter(|(_, norm)| *norm > NOISE_SHARE * largest) {
            terms.entry(name).or_default().push(term.clone());
        }
    }
    Ok(Arc::new(move |judge| {
        for (name, terms) in &terms {
            judge.learn(name, |facts| facts.terms = Some(terms.clone()));
        }
        for what in &idle {
            judge.leave_unchecked(what);
        }
    }))
}
