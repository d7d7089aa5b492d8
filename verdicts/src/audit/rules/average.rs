//! Is a change only the rounding of an average? An EMA of a frozen weight drifts, each element by a tiny share of
//! itself, and most not at all. An optimizer's step does not shrink with the element, so however low the rate it
//! changes the smallest elements of a matrix by a large share.

use super::copy;
use crate::audit::facts::Tensor;

/// An EMA at 0.9999 comes to rest within 5,000 steps of f32's spacing, which is 6e-4 of a value.
pub(super) const LARGEST_DRIFT: f64 = 7e-4;
/// In a narrower type that tips some elements over to a neighbour.
const NARROW_SPACINGS: f64 = 2.0;
/// In f32, fewer changed elements than this are an edit. In 300 updates at 0.999, about 15% drift.
const FEWEST: f64 = 0.01;
/// Drift is in proportion if the largest share is within this many times the typical one.
pub(super) const IN_PROPORTION: f64 = 4.0;
/// Equal steps on this many normal elements are in proportion about once in a million.
const MANY: usize = 64;

/// A change that is small enough to be rounding.
struct Drift {
    share: f64,
    is_certain: bool,
}

fn drift(tensor: &Tensor, has_decayed: bool) -> Option<Drift> {
    let (difference, values) = (tensor.difference().filter(|own| !own.is_cast)?, tensor.values?);
    // An average rounds equal elements alike.
    let share = difference.largest_share.filter(|_| !difference.has_split)?;
    if share > LARGEST_DRIFT.max(NARROW_SPACINGS * values.epsilon) {
        return None;
    }
    let changed = difference.changed as f64 / values.count as f64;
    let is_large_matrix = values.is_matrix && values.count >= MANY;
    let is_sparse = changed <= 0.5;
    // Decay in f32 changes every element. In a narrow type slight decay changes few.
    if has_decayed && (values.bits < 32 || !is_sparse) {
        return None;
    }
    if values.bits < 32 {
        return Some(Drift { share, is_certain: is_sparse && is_large_matrix });
    }
    let typical = difference.norm / difference.norm_before / changed.sqrt();
    let is_in_proportion = is_large_matrix && share <= IN_PROPORTION * typical;
    Some(Drift { share, is_certain: changed >= FEWEST && (is_sparse || is_in_proportion) })
}

/// For each tensor, whether it is the same as before but for a cast or such rounding.
///
/// Gains near 1 train by tiny shares too. They have only drifted if another tensor certainly did, about as far.
pub(super) fn still(tensors: &[Tensor], has_decayed: impl Fn(&Tensor) -> bool) -> Vec<bool> {
    let copies = copy::copies(tensors);
    let mut drifts = Vec::new();
    for (tensor, &is_copy) in tensors.iter().zip(&copies) {
        drifts.push(if is_copy { None } else { drift(tensor, has_decayed(tensor)) });
    }
    let certain = drifts.iter().flatten().filter(|own| own.is_certain);
    let farthest = certain.map(|own| own.share).fold(0.0, f64::max);
    let mut still = Vec::new();
    for ((tensor, drift), is_copy) in tensors.iter().zip(drifts).zip(copies) {
        // One step of a narrow type is as much as sound training may show.
        let is_narrow = tensor.values.is_some_and(|values| values.bits < 32);
        let may_follow = !is_narrow || tensor.is_expected != Some(true);
        let has_drifted =
            drift.is_some_and(|own| own.is_certain || (may_follow && own.share <= IN_PROPORTION * farthest));
        still.push(has_drifted || is_copy || tensor.difference().is_some_and(|own| own.is_cast));
    }
    still
}
