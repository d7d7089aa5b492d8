//! Does it train from the model as initialised? Priming fills the zero tensors, and so hides two of them that hold
//! each other still. As initialised, a parameter may wait some steps but must move in the end.

use super::answer::{Answer, Failure, Need};
use super::case::{Case, Seen};
use super::{applied, signal};
use crate::observation::{Signal, Stage};

/// In a routed model, how often batches should have reached a parameter before its standing still counts.
const CHANCES: f64 = 24.0;

pub(super) fn judge(case: &Case<'_>) -> Answer {
    let steps = || case.history.iter().filter(|seen| seen.stage == Stage::AsInitialised);
    let trains_when_primed = case.history.iter().any(|seen| seen.stage == Stage::Primed && seen.has_moved());
    let Some(last) = steps().next_back() else {
        return Answer::Pass;
    };
    if !trains_when_primed || steps().any(Seen::has_moved) {
        return Answer::Pass;
    }
    if case.is_routed {
        // One miss more than was seen, since a few hits in a row do not prove that every batch hits.
        let rate = case.facts.hits as f64 / (case.facts.batches + 1) as f64;
        let present = steps().filter(|seen| seen.observation.signal != Signal::Absent).count();
        let mut chances = rate * last.number as f64;
        if case.facts.hits < case.facts.batches {
            chances = chances.min(2.0 * present as f64);
        }
        if chances < CHANCES {
            let note = "the start as initialised, for the tensors that few batches reach";
            return Answer::Undecided(Need::Steps, Some(note));
        }
    }
    let telling = steps().max_by_key(|seen| seen.observation.signal).unwrap_or(last);
    let when = format!("in all {} steps from the start as initialised", last.number);
    let failure = if telling.is_real() {
        Failure::new(applied::standstill(telling).verdict, format!("the gradient is without effect {when}"))
    } else {
        let gradient = signal::describe(telling.observation.signal);
        Failure::new(signal::verdict_of(telling), format!("the gradient is {gradient} {when}"))
    };
    Answer::Suspect(Need::Steps, failure.in_stage(&Stage::AsInitialised))
}

/// The step at which it first moved, if it had to wait for a gradient.
pub(super) fn gated_until(case: &Case<'_>) -> Option<usize> {
    let steps =
        || case.history.iter().filter(|seen| matches!(seen.stage, Stage::AsInitialised | Stage::Live));
    let first = steps().next()?;
    let has_waited = match first.stage {
        Stage::Live => !first.is_real() && first.observation.signal != Signal::Absent,
        _ if case.is_routed => {
            first.observation.signal == Signal::Zero && case.facts.hits == case.facts.batches
        }
        _ => !first.has_moved(),
    };
    steps().find(|seen| seen.has_moved()).filter(|_| has_waited).map(|seen| seen.number)
}
