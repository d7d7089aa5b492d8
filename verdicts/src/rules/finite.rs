//! Is it finite? A NaN in a row that no batch has read yet ends the run when one does.

use super::answer::{Advice, Answer, fail};
use super::case::Case;
use crate::Verdict;
use crate::observation::Signal;

pub(super) const ADVICE: &[Advice] = &[Advice {
    verdict: Verdict::NonFinite,
    cause: "an overflow, a division by zero, or weights that were not finite to begin with",
    fix: "check the loaded weights; in f16, keep the optimizer in f32 or raise its epsilon to 1e-4",
}];

pub(super) fn judge(case: &Case<'_>) -> Answer {
    let first_norm = case.facts.first_norm.unwrap_or(0.0);
    if first_norm.is_nan() {
        return fail(Verdict::NonFinite, "it holds a NaN before any step");
    }
    // A frozen tensor of infinities and zeros is an attention mask.
    if first_norm.is_infinite() && case.param.is_expected {
        return fail(Verdict::NonFinite, "it holds an infinity before any step");
    }
    for seen in case.history.iter().chain(case.recent) {
        if seen.observation.signal == Signal::NonFinite {
            return fail(Verdict::NonFinite, "the gradient is not finite");
        }
        if seen.observation.update.is_some_and(|update| !update.is_finite) {
            return fail(Verdict::NonFinite, "the weight is not finite after the step");
        }
    }
    if case.facts.ends_broken {
        return fail(Verdict::NonFinite, "the weight is not finite at the end of the run");
    }
    Answer::Pass
}
