//! Does it also train with dropout and the like switched on? This is asked if the steps had to run without them.

use super::answer::{Answer, fail};
use super::case::Case;
use crate::Verdict;
use crate::observation::Signal;

pub(super) fn judge(case: &Case<'_>) -> Answer {
    let (verdict, what) = match case.facts.with_random_layers {
        Some(Signal::NonFinite) => (Verdict::NonFinite, "the gradient is not finite"),
        _ if case.best_signal() < Signal::Real => return Answer::Pass,
        Some(Signal::Absent) => (Verdict::NoGradient, "the loss does not reach it"),
        Some(Signal::Zero) => (Verdict::ZeroGradient, "the gradient is exactly zero"),
        Some(Signal::Noise) => (Verdict::ZeroGradient, "the gradient is only rounding noise"),
        Some(Signal::Real) | None => return Answer::Pass,
    };
    fail(verdict, format!("{what} while dropout and the like are switched on"))
}
