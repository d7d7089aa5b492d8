//! Is it of a size that a weight can have? A run can diverge and stay finite. Sizes are root mean squares.

use super::case::{Answer, Case, answer};
use crate::audit::facts::Role;
use crate::audit::state::State;

/// For what an adapter adds. Weights are near 0.02, and factors of 0.5 and 0.3 at rank 64 add about 1.
const LARGEST_PRODUCT: f64 = 20.0;
/// For a matrix, a token or a part of an adapter, by itself.
const LARGEST_ALONE: f64 = 1000.0;
/// For another vector by itself. Gains can be in the hundreds, and this is far beyond f16. A scalar may be a mask's value.
const LARGEST_VECTOR: f64 = 1e6;
/// How many times its earlier size a tensor may have, or an adapter's product that of its base.
const MOST_GROWTH: f64 = 100.0;
/// What starts near zero grows by any factor, so growth counts from the usual size of a matrix or of a gain.
const USUAL_MATRIX: f64 = 0.02;
const USUAL_VECTOR: f64 = 1.0;

pub(super) fn judge(case: &Case<'_>) -> Option<Answer> {
    let values = case.tensor.values?;
    // 8-bit floats are often scaled to fill their range, and the scale is kept elsewhere.
    if case.tensor.role == Role::Buffer || values.bits <= 8 {
        return None;
    }
    let product = case.adapter.and_then(|adapter| adapter.typical());
    let is_too_large = match case.tensor.difference() {
        Some(difference) => {
            let usual = if values.is_matrix { USUAL_MATRIX } else { USUAL_VECTOR };
            let before = difference.norm_before / (values.count as f64).sqrt();
            values.typical() > MOST_GROWTH * before.max(usual)
        }
        None if values.is_matrix || case.adapter.is_some() || case.tensor.role == Role::Token => {
            values.typical() > LARGEST_ALONE
        }
        None => values.count > 1 && values.typical() > LARGEST_VECTOR,
    };
    let largest_product = match case.adapter.and_then(|adapter| adapter.typical_of_base()) {
        Some(base) => LARGEST_PRODUCT.min(MOST_GROWTH * base.max(USUAL_MATRIX)),
        None => LARGEST_PRODUCT,
    };
    if is_too_large || product.is_some_and(|product| product > largest_product) {
        return answer(
            State::Exploded,
            "training diverged; lower the learning rate, or go back to an earlier save",
        );
    }
    None
}
