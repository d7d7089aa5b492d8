//! The checks that a cell runs only if it is asked to. Each starts from the primed model.

mod differences;
mod independence;
mod resume;

use burn::tensor::DType;

use super::context::Context;
use super::ledger::Ledger;
use super::{Stop, cast};
use crate::Subject;

pub(super) fn run<S: Subject>(
    context: &Context<'_, S>,
    primed: &S::Model,
    ledger: &mut Ledger,
) -> Result<(), Stop> {
    match context.checker.finite_differences {
        true => differences::check(context, primed, ledger)?,
        false => ledger.leave_unchecked("gradients against finite differences"),
    }
    match context.checker.samples {
        // It is a matter of the model's structure, which f32 shows more sharply.
        Some(samples) if context.is_mixed() => {
            independence::check(&context.in_dtype(DType::F32), &cast(primed, DType::F32), samples, ledger)?;
        }
        Some(samples) => independence::check(context, primed, samples, ledger)?,
        None => ledger.leave_unchecked("that the samples of a batch are independent"),
    }
    match context.checker.resume {
        true => resume::check(context, primed, ledger)?,
        false => ledger.leave_unchecked("saving, reloading and resuming"),
    }
    Ok(())
}
