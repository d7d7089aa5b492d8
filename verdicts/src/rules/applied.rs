//! Does the gradient move it? A weight that changes proves nothing, since weight decay and old momentum do that alone.

use super::answer::{Advice, Answer, Failure, Need, fail};
use super::case::{Case, Seen};
use crate::Verdict;
use crate::observation::{Effect, Stage};

/// Of the elements, those that a made-up gradient must move. Rounding keeps fewer than one in a hundred still.
const LEAST_SHARE: f64 = 0.875;
/// After this many steps that should have shown, a warm-up is no excuse.
const OVERDUE_STEPS: usize = 8;
/// If no step changes this share of the elements, only those near zero can move.
const LEAST_LIVE_SHARE: f64 = 0.2;
/// So many steps show that.
const SHARE_STEPS: usize = 6;

pub(super) const ADVICE: &[Advice] = &[
    Advice {
        verdict: Verdict::NotApplied,
        cause: "the optimizer skips the parameter, its learning rate is zero, or the model does not read the result",
        fix: "collect the gradients against the model that computed the loss, step that one, keep what the step returns, and read weights with `val()`",
    },
    Advice {
        verdict: Verdict::RoundedAway,
        cause: "the learning rate is too small for weights of this size and float type",
        fix: "keep trainable weights in f32, or raise the learning rate",
    },
];

pub(super) fn judge(case: &Case<'_>) -> Answer {
    let with_gradient = || case.history.iter().filter(|seen| seen.is_real());
    if case.facts.changes_output == Some(false) && with_gradient().next().is_some() {
        return fail(Verdict::NotApplied, "the model's output is the same without its adapters");
    }
    if with_gradient().any(|seen| seen.stage != Stage::WarmUp && seen.has_moved())
        || is_unlike_decay(case.history)
    {
        return match case.facts.rehearsed_share {
            Some(share) if share < LEAST_SHARE => fail(
                Verdict::NotApplied,
                format!("the optimizer moves only {:.0}% of its elements", 100.0 * share),
            ),
            _ => Answer::Pass,
        };
    }
    if let Some(strict) = with_gradient().find(|seen| seen.stage == Stage::Primed) {
        return Answer::Fail(standstill(strict));
    }
    if with_gradient().next_back().is_some_and(|seen| seen.effect() == Some(Effect::Faded)) {
        return Answer::Postponed;
    }
    let overdue =
        with_gradient().filter(|seen| seen.observation.update.is_some_and(|own| own.is_overdue)).count();
    let shrunk = with_gradient().find(|seen| matches!(seen.effect(), Some(Effect::LikeDecay(..))));
    match shrunk.or(with_gradient().next_back()) {
        Some(seen) if overdue >= OVERDUE_STEPS => Answer::Suspect(Need::Steps, standstill(seen)),
        Some(seen) => Answer::Suspect(Need::Steps, standstill(seen).unless_warming_up()),
        None => Answer::Pass,
    }
}

/// In half precision a tensor can move in every step while most of its elements stand still for ever.
pub(super) fn judge_share(case: &Case<'_>) -> Answer {
    match case.facts.moved_share {
        Some((share, steps)) if share < LEAST_LIVE_SHARE && steps < SHARE_STEPS => {
            Answer::Undecided(Need::Steps, None)
        }
        Some((share, _)) if share < LEAST_LIVE_SHARE => {
            let detail = format!("no step changed over {:.0}% of its elements", 100.0 * share);
            Answer::Suspect(Need::Steps, Failure::new(Verdict::RoundedAway, detail).unless_warming_up())
        }
        _ => Answer::Pass,
    }
}

/// Whether steps that each look like weight decay would need different rates of it.
pub(super) fn is_unlike_decay(steps: &[Seen]) -> bool {
    let (mut least, mut most) = (0.0, f64::INFINITY);
    for seen in steps.iter().filter(|seen| seen.is_real()) {
        if let Some(Effect::LikeDecay(own_least, own_most)) = seen.effect() {
            (least, most) = (own_least.max(least), own_most.min(most));
        }
    }
    least > most
}

pub(super) fn standstill(seen: &Seen) -> Failure {
    let (verdict, detail) = match seen.effect() {
        Some(Effect::BelowSpacing) => {
            (Verdict::RoundedAway, "0% of its elements moved: the update is below the spacing of its values")
        }
        Some(Effect::Refused) => {
            (Verdict::NotApplied, "the step was refused, since other gradients are not finite")
        }
        Some(Effect::NotAveraged) => (Verdict::NotApplied, "the weight moved, but its EMA stood still"),
        Some(Effect::LikeDecay(..)) => {
            (Verdict::NotApplied, "it had a gradient, but only shrank as by weight decay")
        }
        _ if seen.stage == Stage::Live => (Verdict::NotApplied, "it had a gradient, but never moved"),
        _ => (Verdict::NotApplied, "the weight is what it would be with a zero gradient"),
    };
    Failure::new(verdict, detail)
}
