//! Does it move downhill, and go on doing so? An optimizer that climbs, or that applies the gradient to other
//! elements, moves every weight just as far as a sound one.
//!
//! On a steady gradient, SGD, Adam and Lion score 1 and Muon over 0.9. Wrong elements score the share that is right
//! by chance: a half for a transposed 2×2 matrix, and less for larger ones.

use super::answer::{Advice, Answer, Failure, Need, fail};
use super::case::{Case, Seen};
use crate::Verdict;
use crate::observation::{Agreement, Update};

/// The least score on a made-up, steady gradient.
const REHEARSED: f64 = 0.75;
/// One step of a live run with this score settles it.
const CONVINCING: f64 = 0.9;
/// A live run scores above this even if the monitor sees the gradient of only one of 32 ranks.
const FAINT: f64 = 0.15;
/// A run that climbs with momentum, on noisy gradients, scores about -0.35.
const CLIMBING: f64 = -0.1;
/// An update whose turn scores above this is on its way downhill, and one below the negative is not.
const TURNING: f64 = 0.5;
/// A gradient below this share of its first is that of a minimum.
const FADED: f64 = 1e-2;

pub(super) const ADVICE: &[Advice] = &[Advice {
    verdict: Verdict::Uphill,
    cause: "the learning rate or the update has the wrong sign, or the update is transposed or shifted",
    fix: "subtract the update, and keep the gradient's layout on its way through the optimizer",
}];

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
    let updates =
        || case.history.iter().filter(|seen| seen.has_moved()).filter_map(|seen| seen.observation.update);
    let turn = pooled(agreements(case, |update| update.agreement_of_turn));
    let is_turning = turn.is_some_and(|own| own.score > TURNING);
    // Adam makes full steps toward zero of a weight decay that is added to the gradient. Some go downhill by chance.
    let is_like_decay = updates().all(|update| update.only_shrinks) && !is_turning && !is_convincing(overall);
    let has_descended = updates().any(descends) || (overall.score > -0.5 && of_change().any(is_convincing));
    if has_descended && !is_like_decay {
        return Answer::Pass;
    }
    let always_climbs = direct().count() >= 4 && overall.score < -0.99;
    if is_like_decay
        && updates().count() >= 4
        && overall.score < 0.5
        && !always_climbs
        && !case.run.has_negative_rate
    {
        let detail = "it had a gradient, but only shrank as by weight decay";
        return Answer::Suspect(Need::Steps, Failure::new(Verdict::NotApplied, detail));
    }
    let is_wrong = |own: Agreement| is_surely_below(own, FAINT);
    let climbs = always_climbs || (is_wrong(overall) && pooled(of_change()).is_none_or(is_wrong));
    if (climbs && !is_turning) || (case.run.has_negative_rate && overall.score < CLIMBING) {
        Answer::Suspect(Need::Steps, uphill(overall.score))
    } else {
        Answer::Undecided(Need::Steps, None)
    }
}

/// For a later look at a parameter that has trained. Momentum may carry it uphill for dozens of steps.
pub(super) fn judge_later(case: &Case<'_>) -> Answer {
    let Some(direct) = pooled(agreements(case, |update| update.agreement)).filter(|own| own.score < CLIMBING)
    else {
        return Answer::Pass;
    };
    if case.run.has_negative_rate {
        return Answer::Suspect(Need::Steps, uphill(direct.score));
    }
    // At a minimum, weight decay and rounding decide where it goes. The gradient of a run that climbs does not fade.
    let largest =
        |steps: &[Seen]| steps.iter().filter_map(|seen| seen.observation.gradient_norm).fold(0.0, f64::max);
    if largest(case.recent) < FADED * largest(case.history) {
        return Answer::Pass;
    }
    // One step has no turn, but the look lasts for two anyway.
    match pooled(agreements(case, |update| update.agreement_of_turn)).filter(|turn| turn.score < -TURNING) {
        Some(turn) if is_surely_below(turn, 0.0) => Answer::Suspect(Need::Steps, uphill(direct.score)),
        Some(_) => Answer::Undecided(Need::Steps, None),
        None => Answer::Pass,
    }
}

/// By three times what chance does to the score of so many elements.
fn is_surely_below(agreement: Agreement, limit: f64) -> bool {
    agreement.score + 3.0 / agreement.elements.sqrt() < limit
}

fn agreements<'a>(
    case: &Case<'a>,
    which: fn(Update) -> Option<Agreement>,
) -> impl Iterator<Item = Agreement> + use<'a> {
    let moved = case.latest().iter().filter(|seen| seen.has_moved());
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
