//! Did what should train move, and did the rest stay?

use super::case::{Answer, Case, answer};
use crate::audit::facts::{Pairing, Role};
use crate::audit::state::State;

pub(super) const NOT_MOVED: &str =
    "they got no gradient, the optimizer lacked them, or their updates rounded away";

pub(super) fn judge_frozen(case: &Case<'_>) -> Option<Answer> {
    let has_changed = match case.tensor.pairing {
        Pairing::Paired(_) => !case.is_still,
        Pairing::Alone => case.tensor.role == Role::StartsAtZero && !case.tensor.values?.is_zero,
        _ => false,
    };
    if has_changed && case.tensor.is_expected == Some(false) {
        return answer(State::FrozenMoved, "they were not frozen, or the patterns leave them out");
    }
    None
}

pub(super) fn judge(case: &Case<'_>) -> Option<Answer> {
    let difference = case.tensor.difference()?;
    if !case.is_still {
        answer(State::Moved, "")
    } else if case.tensor.is_expected == Some(true) {
        answer(State::NotMoved, NOT_MOVED)
    } else if difference.is_cast {
        answer(State::Unchanged, "")
    } else {
        answer(
            State::Unchanged,
            "they differ only by rounding, as in a narrower copy or an EMA of frozen weights",
        )
    }
}
