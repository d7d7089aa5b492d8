//! Is its update kept? Burn's optimizers return a new model. A loop that drops it takes one good step after another,
//! each from the same weights.

use super::answer::{Answer, Failure, Need, fail};
use super::case::{Case, Seen};
use crate::Verdict;

const FEW_ELEMENTS: usize = 4;

pub(super) fn judge(case: &Case<'_>) -> Answer {
    // A few values may be back at the bound that they are clamped to.
    let is_large = case.param.shape.iter().product::<usize>() >= FEW_ELEMENTS;
    if case.facts.ends_as_it_began && is_large && case.history.iter().any(Seen::has_moved) {
        return fail(
            Verdict::NotApplied,
            "it has moved, but ends the run with the values that it began with",
        );
    }
    if !case.is_live() || !case.latest().iter().any(Seen::has_moved) {
        return Answer::Pass;
    }
    match case.facts.is_kept {
        Some(true) => Answer::Pass,
        None if !case.run.is_under_way => Answer::Pass,
        None => Answer::Undecided(Need::Steps, None),
        Some(false) => {
            let detail = "its update is thrown away, so each step starts from the same weights";
            Answer::Suspect(Need::Steps, Failure::new(Verdict::NotApplied, detail))
        }
    }
}
