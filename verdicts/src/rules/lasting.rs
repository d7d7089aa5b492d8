//! Does it go on training? A run whose updates stop after its first steps passes every check of those steps.
//!
//! Late in a sound run, gradients fade to noise, a decayed rate makes updates too small for the weights, and a router
//! passes an expert over. None of that fails. What does is a parameter that the loss or the optimizer has dropped, and
//! a rate that is zero for long.

use super::answer::{Advice, Answer, Failure, Need};
use super::case::{Case, Seen};
use super::{applied, downhill};
use crate::Verdict;
use crate::facts::Standstill;
use crate::observation::{Effect, Signal};

pub(super) const ADVICE: &[Advice] = &[Advice {
    verdict: Verdict::Stalled,
    cause: "the schedule has run out, the optimizer has dropped the parameter or its state stops it, or the layer was frozen or cut off on the way",
    fix: "give the schedule the run's number of optimizer steps, and look at what the loop does from that step on",
}];

/// For any parameter that has moved.
pub(super) fn judge_standstill(case: &Case<'_>) -> Answer {
    let has_moved = || case.history.iter().any(Seen::has_moved);
    let Some(Standstill { after, lacks_steps }) = case.run.standstill.filter(|_| has_moved()) else {
        return Answer::Pass;
    };
    let detail = if lacks_steps {
        format!("the backward passes went on after step {after}, and no step followed")
    } else {
        format!("the learning rate has been zero, or under a millionth of its highest, since step {after}")
    };
    Answer::Fail(Failure::new(Verdict::Stalled, detail))
}

/// For a later look at a parameter that has trained.
pub(super) fn judge(case: &Case<'_>) -> Answer {
    let (steps, Some(first)) = (case.recent, case.recent.first()) else {
        return Answer::Pass;
    };
    if steps.iter().any(Seen::has_moved) {
        return downhill::judge_later(case);
    }
    if case.param.is_exempt(Verdict::Staged) || applied::is_unlike_decay(steps) {
        return Answer::Pass;
    }
    let is_too_small = |seen: &Seen| matches!(seen.effect(), Some(Effect::Faded | Effect::BelowSpacing));
    if steps.iter().rfind(|seen| seen.is_real()).is_some_and(is_too_small) {
        return Answer::NotChecked(
            "the last steps of the tensors whose updates have become too small to change them",
        );
    }
    let stalled = |need, what: &str| {
        let detail = format!("it trained at first, but from step {} on {what}", first.number);
        Answer::Suspect(need, Failure::new(Verdict::Stalled, detail).unless(Verdict::Staged))
    };
    match steps.iter().map(|seen| seen.observation.signal).max().unwrap_or_default() {
        Signal::Real => stalled(Need::Steps, "its gradient did not move it"),
        Signal::Noise | Signal::NonFinite => Answer::Pass,
        _ if case.param.is_exempt(Verdict::Conditional) => Answer::Pass,
        _ if case.facts.is_passed_over => {
            Answer::NotChecked("the last steps of the tensors that routing has passed over")
        }
        Signal::Zero => stalled(Need::Gradient, "its gradient was exactly zero"),
        Signal::Absent => stalled(Need::Gradient, "it had no gradient"),
    }
}
