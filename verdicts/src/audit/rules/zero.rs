//! Is it all zeros? An adapter starts with one part at zero, and does nothing until that moves. Zero biases are common.

use super::case::{Answer, Case, answer};
use crate::audit::facts::Role;
use crate::audit::state::State;

pub(super) fn judge(case: &Case<'_>) -> Option<Answer> {
    let values = case.tensor.values.filter(|values| values.is_zero)?;
    // The patterns decide about what has not changed.
    if case.is_still && case.tensor.is_expected.is_some() {
        return None;
    }
    let is_plain_vector = !values.is_matrix && case.adapter.is_none() && case.tensor.role != Role::Token;
    match case.tensor.role {
        Role::StartsAtZero => answer(
            State::ZeroUp,
            "these adapters never trained and have no effect; check their gradients under checkpointing",
        ),
        Role::Buffer => None,
        _ if case.is_still || (is_plain_vector && !case.run.is_all_zeros) => None,
        _ => answer(
            State::ZeroMatrix,
            "a layer that starts at zero never trained, or its weights were lost in saving",
        ),
    }
}
