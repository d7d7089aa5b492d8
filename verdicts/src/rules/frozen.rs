//! If it is frozen, does it stay so? What changes and is not saved with the adapters makes the saved model another
//! one. That holds for the running statistics of a frozen norm too.

use super::answer::{Advice, Answer, Failure, fail};
use super::case::Case;
use crate::{Role, Verdict};

pub(super) const ADVICE: &[Advice] = &[Advice {
    verdict: Verdict::FrozenMoved,
    cause: "it needs a gradient although the recipe does not expect it to train, or it is a running statistic of a layer that is still in training mode",
    fix: "freeze its module with `freeze`, which unlike `no_grad` also stops running statistics, or add it to the recipe",
}];

pub(super) fn judge(case: &Case<'_>) -> Answer {
    if case.facts.has_moved_while_frozen {
        return fail(Verdict::FrozenMoved, "it was frozen on the way, and the optimizer went on moving it");
    }
    if case.facts.has_changed != Some(true) || case.param.is_exempt(Verdict::Averaged) {
        return Answer::Pass;
    }
    if case.param.is_expected {
        return fail(Verdict::FrozenMoved, "rows that are not expected to train have changed");
    }
    if !case.is_frozen {
        return Answer::Pass;
    }
    let detail = match case.param.role {
        Role::Buffer => "its layer is frozen, but this running statistic changed",
        _ => "not expected to train, but changed",
    };
    let failure = Failure::new(Verdict::FrozenMoved, detail);
    if case.facts.is_tracked == Some(true) {
        Answer::Fail(failure)
    } else {
        Answer::Fail(failure.unless(Verdict::Averaged))
    }
}
