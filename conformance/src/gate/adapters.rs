//! Adapters that train must also change what the model returns.

use gradzoo_lora::{adapter_names, is_up_matrix};
use gradzoo_ops::params;
use gradzoo_training::TrainError;
use gradzoo_verdicts::Judge;

use super::context::{Context, constant};
use crate::Subject;

/// Routing or a dropped layer can take one batch past all of them, and half precision can round their effect on one loss away.
const BATCHES: usize = 64;

enum Output {
    Changed,
    Same,
    /// It is a single number, as the loss is if the subject gives no output.
    SameNumber,
}

pub(super) fn check<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    judge: &mut Judge,
) -> Result<(), TrainError> {
    let adapters = adapter_names(primed);
    if adapters.is_empty() {
        return Ok(());
    }
    let mut output = compare(context, &context.working(primed))?;
    if matches!(output, Output::SameNumber) && context.is_narrowed() {
        let (wide, model) = context.widened(primed);
        output = compare(wide, &model)?;
    }
    for name in &adapters {
        judge.learn(name, |facts| facts.changes_output = Some(matches!(output, Output::Changed)));
    }
    Ok(())
}

/// With the adapters and without, until a batch shows a change.
fn compare<S: Subject>(context: Context<'_, S>, model: &S::Model) -> Result<Output, TrainError> {
    let base = params::map(model.clone(), |name, value| {
        is_up_matrix(name).then(|| value.zeros_like().in_place_of(value))
    });
    let mut is_one_number = false;
    for attempt in 0..context.budget(BATCHES) {
        let rng = context.checker.rng(&format!("adapters {attempt}"));
        let batch = context.batch(&rng, &mut context.request(&rng, &context.plain_device()));
        let output = |model: &S::Model| context.output(&constant(model), &batch, &rng);
        let (adapted, plain) = (output(model)?, output(&base)?);
        if context.is_repeat(&adapted, &plain) {
            is_one_number = adapted.shape().iter().product::<usize>() == 1;
            continue;
        }
        // Another dropout mask changes the output too.
        if context.subject.draws_from_burn() {
            let repeats =
                context.is_repeat(&adapted, &output(model)?) && context.is_repeat(&plain, &output(&base)?);
            context.trace.with(|traces| traces.has_varied |= !repeats);
        }
        return Ok(Output::Changed);
    }
    Ok(if is_one_number { Output::SameNumber } else { Output::Same })
}
