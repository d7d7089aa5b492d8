//! That one sample's output does not depend on another's input.

use burn::module::Module;
use gradzoo_ops::{AnyTensor, stats};
use gradzoo_training::TrainError;

use crate::check::context::Context;
use crate::check::ledger::Ledger;
use crate::request::Redraw;
use crate::{Subject, Verdict};

pub(super) fn check<S: Subject>(
    context: &Context<'_, S>,
    primed: &S::Model,
    samples: usize,
    ledger: &mut Ledger,
) -> Result<(), TrainError> {
    let refuse = |expected, found: String| Err(TrainError::setting("independent samples", expected, found));
    if samples < 2 {
        return refuse("a batch of 2 or more", samples.to_string());
    }
    let (model, rng) = (primed.valid(), context.checker.rng("independence"));
    let output = |redrawn: Option<usize>| {
        let redraw = redrawn.map(|sample| Redraw { sample, samples, rng: rng.fork("other data") });
        context
            .output(&model, &context.batch(&rng, context.checker.device(), |request| request.redraw = redraw))
    };
    let plain = output(None)?;
    if !plain.shape()[0].is_multiple_of(samples) {
        return refuse(
            "an output with the samples in its first dimension",
            format!("the shape {:?}", plain.shape()),
        );
    }
    if !stats::norm(&plain).is_finite() {
        ledger.fail_cell(Verdict::NonFinite, "the output is not finite when the model runs as for inference");
        return Ok(());
    }
    let split = |output: AnyTensor| {
        Vec::from_iter(output.flatten().chunk(samples, 0).into_iter().map(AnyTensor::from))
    };
    // It is not bit for bit, since a kernel may scale by the whole batch's maximum.
    let (plain, tolerance) = (split(plain), context.tolerances().forward);
    for redrawn in 0..samples {
        let changes = split(output(Some(redrawn))?)
            .into_iter()
            .zip(&plain)
            .map(|(now, was)| stats::relative_error(&now, was));
        let changes: Vec<_> = changes.collect();
        if let Some(other) = (0..samples).find(|&other| other != redrawn && changes[other] > tolerance) {
            let detail = format!(
                "sample {other}'s output changes by {:.1e} with sample {redrawn}'s input",
                changes[other]
            );
            ledger.fail_cell(Verdict::BatchMixing, detail);
            return Ok(());
        }
        if changes[redrawn] == 0.0 && !ledger.is_clean() {
            // The model is at fault and not the settings, and an error would hide its findings.
            ledger.leave_unchecked("that the samples are independent, since the output ignores the input");
            return Ok(());
        } else if changes[redrawn] == 0.0 {
            let expected =
                "inputs from the request's `normal` or `indices`, with the samples in the first dimension";
            return refuse(expected, format!("that other data for sample {redrawn} changes nothing"));
        }
    }
    Ok(())
}
