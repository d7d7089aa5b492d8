//! Does it move downhill, and go on doing so? An optimizer that climbs, or that applies the gradient to other
//! elements, moves every weight just as far as a sound one.
//!
//! On a steady gradient, SGD, Adam and Lion score 1 and Muon over 0.9. Wrong elements score the share that is right
//! by chance: a half for a transposed 2×2 matrix, and less for larger ones.

use super::{Advice, Answer, Case, Failure, Need, fail};
use crate::Verdict;
use crate::observation::{Agreement, Update};

/// The least score on a made-up, steady gradient.
const REHEARSED: f64 = 0.75;
/// One step of a live run with this score settles it.
const CONVINCING: f64 = 0.9;
/// A live run scores above this even if the monitor sees the gradient of only one of 32 ranks.
const FAINT: f64 = 0.15;

pub(super) const ADVICE: &[Advice] = &[
    Advice {
        verdict: Verdict::Uphill,
        cause: "the learning rate or the update has the wrong sign, or the update is transposed or shifted",
        fix: "subtract the update, and keep the gradient's layout on its way through the optimizer",
    },
    Advice {
        verdict: Verdict::Stalled,
        cause: "the optimizer's state stops its updates after the first step",
        fix: "check what the optimizer does when it has a state",
    },
];

pub(super) fn judge(case: &Case<'_>) -> Answer {
    if case.is_live() {
        return judge_live(case);
    }
    if let Some(score) =
        agreements(case, |update| update.agreement).map(|own| own.score).find(|&own| own < -0.5)
    {
        return Answer::Fail(uphill(score));
    }
    if !case.history.iter().any(|seen| seen.has_moved()) {
        return Answer::Pass;
    }
    for (step, score) in (1..).zip(&case.facts.rehearsal) {
        match *score {
            Some(score) if score < REHEARSED => return Answer::Fail(uphill(score)),
            None if case.facts.rehearsal[0].is_some() => {
                return fail(Verdict::Stalled, format!("a steady gradient has no effect in step {step}"));
            }
            _ => {}
        }
    }
    Answer::Pass
}

/// The optimizer may have momentum from before, so what is new in each update gets a hearing too.
fn judge_live(case: &Case<'_>) -> Answer {
    let direct = || agreements(case, |update| update.agreement);
    let of_change = || agreements(case, |update| update.agreement_of_change);
    let Some(overall) = pooled(direct()) else {
        return Answer::Pass;
    };
    let is_convincing = |own: Agreement| own.score >= CONVINCING;
    // With momentum, a climbing update can go downhill by chance. Without it, its change can.
    let descends = |update: Update| {
        update.agreement.is_some_and(is_convincing)
            && update.agreement_of_change.is_none_or(|own| own.score > -0.5)
    };
    let mut updates =
        case.history.iter().filter(|seen| seen.has_moved()).filter_map(|seen| seen.observation.update);
    if updates.any(descends) || (overall.score > -0.5 && of_change().any(is_convincing)) {
        return Answer::Pass;
    }
    let is_wrong = |own: Agreement| {
        let spread = own.elements.sqrt().recip();
        own.score + 3.0 * spread < FAINT
    };
    let always_climbs = direct().count() >= 4 && overall.score < -0.99;
    if always_climbs || (is_wrong(overall) && pooled(of_change()).is_none_or(is_wrong)) {
        Answer::Suspect(Need::Steps, uphill(overall.score))
    } else {
        Answer::Undecided(Need::Steps, None)
    }
}

fn agreements<'a>(
    case: &Case<'a>,
    which: fn(Update) -> Option<Agreement>,
) -> impl Iterator<Item = Agreement> + use<'a> {
    let moved = case.history.iter().filter(|seen| seen.has_moved());
    moved.filter_map(move |seen| which(seen.observation.update?))
}

fn pooled(all: impl Iterator<Item = Agreement>) -> Option<Agreement> {
    let (mut sum, mut elements) = (0.0, 0.0);
    for own in all {
        sum += own.score * own.elements;
        elements += own.elements;
    }
    (elements > 0.0).then(|| Agreement { score: sum / elements, elements })
}

fn uphill(score: f64) -> Failure {
    let share = 50.0 * (1.0 - score);
    Failure::new(Verdict::Uphill, format!("{share:.0}% of its update goes up the gradient"))
}
