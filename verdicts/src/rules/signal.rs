//! Does the gradient say anything? Weight decay moves a parameter whose gradient is zero, and Adam makes full steps
//! of rounding noise, so both look like training.
//!
//! A bias that cancels is common and harmless, and is `inert`. A whole matrix that does is a fault in the model.

use super::answer::{Advice, Answer, Failure, Need};
use super::case::{Case, Seen};
use crate::Verdict;
use crate::observation::{Signal, Stage};

const CAUSE: &str = "a factor on the way to the loss is always zero or cancels: a frozen zero layer, both LoRA factors \
                     at zero, a softmax over one key, or a norm group of one channel";
const FIX: &str = "give that factor a start other than zero, or freeze what lies behind it";

pub(super) const ADVICE: &[Advice] = &[
    Advice { verdict: Verdict::ZeroGradient, cause: CAUSE, fix: FIX },
    Advice { verdict: Verdict::DecayOnly, cause: CAUSE, fix: FIX },
];

pub(super) fn judge(case: &Case<'_>) -> Answer {
    let best = case.best_signal();
    if best == Signal::Absent || case.param.is_exempt(Verdict::Inert) {
        return Answer::Pass;
    }
    if best >= Signal::Real {
        return under_conditions(case);
    }
    let cancels = case.param.is_vector() && (best == Signal::Noise || case.facts.cancels == Some(true));
    let Some(telling) = case.history.iter().rfind(|seen| seen.observation.signal == best) else {
        return Answer::Pass;
    };
    let gradient = describe(best);
    if case.is_live() {
        if cancels {
            let note = "the tensors with tiny gradients, suspected of being inert";
            return Answer::Undecided(Need::Gradient, Some(note));
        }
        if case.param.is_exempt(Verdict::Conditional) {
            return Answer::Unjudged(Need::Gradient);
        }
        let detail = format!("in {} steps its gradient was {gradient}", case.history.len());
        let failure = Failure::new(verdict_of(telling), detail);
        return Answer::Suspect(Need::Gradient, failure.unless(Verdict::Inert));
    }
    let failure =
        Failure::new(verdict_of(telling), format!("the gradient is {gradient} from the primed start"));
    let failure = failure.in_stage(&Stage::Primed).unless(Verdict::Inert);
    // A softmax that one batch saturates gives noise too.
    if cancels { Answer::Pass } else { Answer::Suspect(Need::Gradient, failure) }
}

/// What is not exempt must train on each declared kind of batch too.
fn under_conditions(case: &Case<'_>) -> Answer {
    for seen in case.history {
        let Stage::Condition(condition) = &seen.stage else { continue };
        let signal = seen.observation.signal;
        if matches!(signal, Signal::Zero | Signal::Noise) && !case.param.is_excused(condition) {
            if case.is_routed {
                return Answer::NotChecked(
                    "on a declared kind of batch, the tensors that routing may have missed",
                );
            }
            let detail = format!("the gradient is {} when {condition}", describe(signal));
            return Answer::Fail(Failure::new(verdict_of(seen), detail).in_stage(&seen.stage));
        }
    }
    Answer::Pass
}

/// For a step in which the gradient said nothing.
pub(super) fn verdict_of(seen: &Seen) -> Verdict {
    let has_changed = seen.observation.update.is_some_and(|update| update.has_changed);
    if seen.observation.signal == Signal::Zero && has_changed {
        Verdict::DecayOnly
    } else {
        Verdict::ZeroGradient
    }
}

pub(super) fn describe(signal: Signal) -> &'static str {
    if signal == Signal::Noise { "only rounding noise" } else { "exactly zero" }
}
