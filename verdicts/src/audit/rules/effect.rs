//! Does an adapter that is not zero do anything?

use super::case::{Answer, Case, answer};
use crate::audit::facts::Role;
use crate::audit::state::State;

/// Half of the least f16 number. A product below it is zero in that type.
const LEAST_IN_F16: f64 = 2.98e-8;
/// Half the spacing of f32 at 0.02. A product below it leaves a usual weight as it is, in any type.
const LEAST_IN_F32: f64 = 9.3e-10;
/// In steps of the base's type. Merged or not, a product below it changes about one rounded number in a thousand.
/// One step of Adam at a rate of 1e-5 adds twice as much to a usual bf16 weight.
const LEAST_OF_A_STEP: f64 = 1e-3;
const F16_EPSILON: f64 = 1.0 / 1024.0;

pub(super) fn judge(case: &Case<'_>) -> Option<Answer> {
    let (adapter, values) = (case.adapter?, case.tensor.values?);
    if case.is_still && case.tensor.is_expected.is_some() {
        return None;
    }
    if case.tensor.role == Role::StartsAtOne && values.is_one {
        return answer(State::NoEffect, "these adapters never trained, and still multiply by one");
    }
    if adapter.alpha == Some(0.0) {
        return answer(State::NoEffect, "their alpha is 0, which scales these adapters to nothing");
    }
    // If another part is zero, that one is blamed.
    if case.tensor.role != Role::StartsAtZero || case.has_a_zero_part {
        return None;
    }
    let least = if values.epsilon == F16_EPSILON { LEAST_IN_F16 } else { LEAST_IN_F32 };
    if adapter.typical().unwrap_or(values.typical()) < least {
        return answer(
            State::NoEffect,
            "what these adapters add is too small for their type, and rounds to zero",
        );
    }
    let step = adapter.typical_of_base()? * adapter.base_epsilon?;
    if adapter.typical()? < LEAST_OF_A_STEP * step {
        return answer(
            State::NoEffect,
            "what these adapters add is too small for their base's type, and rounds away",
        );
    }
    None
}
