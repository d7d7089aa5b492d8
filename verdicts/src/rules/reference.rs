//! Is the gradient that of the reference? Checkpointing, accumulation and reduction must not change it.
//!
//! Saturated attention and half precision magnify rounding, so what a tensor is allowed is measured: the reference
//! runs again with its loss scaled, which changes every rounding of the backward pass and nothing else.

use super::answer::{Advice, Answer, Failure, fail};
use super::case::{Case, Seen};
use super::signal;
use crate::Verdict;
use crate::observation::{Comparison, Signal};

/// The step's rounding is another draw than those that were measured, of which the largest counts.
const ROOM: f64 = 5.0;
/// A gradient this far off may be half or twice the right one, so agreeing within it proves nothing.
const MEANINGLESS: f64 = 0.5;

pub(super) const ADVICE: &[Advice] = &[Advice {
    verdict: Verdict::WrongGradient,
    cause: "the replay computes something else than the first pass, or ranks or micro-batches are not averaged",
    fix: "seed what a block draws with `Block::new`, and divide by the number of micro-batches of all ranks",
}];

impl Comparison {
    /// The largest error that rounding explains.
    pub fn allowed(&self) -> f64 {
        self.tolerance.max(ROOM * self.rounding)
    }
}

pub(super) fn judge(case: &Case<'_>) -> Answer {
    if let Some(failure) = case.history.iter().find_map(judge_step) {
        return failure;
    }
    let mut comparisons = case.history.iter().filter_map(|seen| seen.observation.reference);
    if comparisons.any(|own| own.signal == Signal::Real && own.error >= MEANINGLESS) {
        return Answer::NotChecked("the gradients that rounding leaves too uncertain to compare");
    }
    Answer::Pass
}

fn judge_step(seen: &Seen) -> Option<Answer> {
    let reference = seen.observation.reference?;
    let detail = match (seen.observation.signal, reference.signal) {
        (Signal::Absent, Signal::Absent) | (Signal::Zero | Signal::Noise, Signal::Zero | Signal::Noise) => {
            return None;
        }
        (Signal::Absent, _) => "the reference has a gradient and the averaged step has none".to_owned(),
        (_, Signal::Absent) => "the step has a gradient and the reference has none".to_owned(),
        (_, Signal::Zero | Signal::Noise) => "the reference's gradient is zero and this is not".to_owned(),
        _ if reference.error <= reference.allowed() => return None,
        (Signal::Zero, _) => {
            let detail = "the gradient is exactly zero although the reference's is not";
            return Some(Answer::Fail(Failure::new(signal::verdict_of(seen), detail)));
        }
        _ if reference.error_after_factor <= reference.allowed() => {
            format!("it is {:.3} times the reference's", reference.factor)
        }
        _ => format!("relative error {:.1e}, where {:.0e} is allowed", reference.error, reference.allowed()),
    };
    Some(fail(Verdict::WrongGradient, detail))
}
