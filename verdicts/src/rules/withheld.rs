//! Does its gradient get as far as a step? If it does not, it is no matter how large it is.

use super::answer::{Answer, Failure, Need, fail};
use super::case::Case;
use crate::Verdict;
use crate::facts::Withheld;

pub(super) fn judge(case: &Case<'_>) -> Answer {
    // These two may be how a run begins.
    let suspect = |detail| Answer::Suspect(Need::Gradient, Failure::new(Verdict::NotApplied, detail));
    match case.facts.withheld {
        None => Answer::Pass,
        Some(Withheld::Cleared) => suspect("it got a gradient, which was gone at the step"),
        Some(Withheld::NoRate) => suspect("its learning rate was zero in every step"),
        Some(Withheld::NoOptimizer) => fail(Verdict::NotApplied, "it is in no optimizer, and never moved"),
        Some(Withheld::NoStep) => {
            fail(Verdict::NotApplied, "it had a gradient, but its optimizer took no step")
        }
        Some(Withheld::Skipped) => {
            fail(Verdict::NotApplied, "the steps were skipped, since other gradients are not finite")
        }
    }
}
