//! Does the user's own step do what its optimizer would do with the gradients of all micro-batches? A loop can lose
//! them, keep old ones or forget the optimizer's state, and every weight still moves downhill.

use super::answer::{Advice, Answer, fail};
use super::case::Case;
use crate::facts::{Departure, RunFacts};
use crate::{Finding, Verdict};

/// One such step may be left over from a trial before the loop.
const UNCLEARED_STEPS: usize = 2;
const IDLE_CLIPS: usize = 3;

pub(super) const ADVICE: &[Advice] = &[Advice {
    verdict: Verdict::WrongStep,
    cause: "the step changes the gradients, the rate or the weights in a way that its optimizer does not",
    fix: "give the optimizer the sum or the mean of all micro-batches' gradients, once, at the rate that is passed in",
}];

impl Departure {
    /// Whether it is more than rounding.
    pub fn is_wrong(&self) -> bool {
        self.error.is_nan() || self.error > self.allowed
    }
}

pub(super) fn judge(case: &Case<'_>) -> Answer {
    if case.facts.uncleared_steps >= UNCLEARED_STEPS {
        return fail(Verdict::WrongStep, "a step gets the gradient of the step before on top of its own");
    }
    match case.facts.departure.filter(Departure::is_wrong) {
        None => Answer::Pass,
        Some(Departure { stands_still: true, .. }) => {
            fail(Verdict::NotApplied, "it has a gradient, but your step does not move it")
        }
        Some(Departure { step, error, .. }) => fail(
            Verdict::WrongStep,
            format!("in step {step} its update differs from the optimizer's by {:.0}%", 100.0 * error),
        ),
    }
}

pub(super) fn judge_clipping(facts: &RunFacts) -> Option<Finding> {
    let detail = "the gradients are not clipped, since the call that should clip them gets none";
    (facts.idle_clips >= IDLE_CLIPS).then(|| Finding::of_cell(Verdict::WrongStep, detail))
}
