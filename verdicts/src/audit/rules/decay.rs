//! Did it only decay? Weight decay multiplies every element by one factor, so nothing grows and all shrink by the
//! same share. Training moves about half of the elements away from zero.

use super::case::{Answer, Case, answer};
use super::copy;
use crate::audit::facts::{Bounds, Tensor};
use crate::audit::state::State;

/// Over many steps in f32, rounding lets the shares by which decay shrinks two elements differ by up to 2 times.
const LOOSE: f64 = 2.5;
/// Nor do they differ by more than this, which is the rounding of 300,000 steps.
const WIDEST: f64 = 0.02;
const TIGHT: f64 = 1.01;
/// Training makes this many elements of both signs all shrink about once in 16 million.
const MANY: usize = 24;
const FEW: usize = 4;
/// How far the share that a doubtful tensor lost may be from that of one which certainly decayed.
const SAME_DECAY: f64 = 1.5;

/// What looks like decay. A few elements, or equal ones, can train like that too.
struct Shrunk {
    share: f64,
    is_certain: bool,
}

fn shrunk(tensor: &Tensor) -> Option<Shrunk> {
    let difference = tensor.difference().filter(|difference| !difference.is_cast)?;
    let own = difference.shrinking?;
    let holds = |bounds: Bounds, slack: f64| bounds.least <= slack * bounds.most;
    if !holds(own.share, LOOSE) || own.share.least - own.share.most > WIDEST {
        return None;
    }
    let is_many = own.negative > 0 && own.negative < own.changed && own.changed >= MANY;
    let is_exact = holds(own.share, TIGHT) && !holds(own.amount, TIGHT) && own.changed >= FEW;
    Some(Shrunk { share: own.norm / difference.norm_before, is_certain: is_many || is_exact })
}

pub(super) fn certain_shares(tensors: &[Tensor]) -> Vec<f64> {
    let certain = tensors.iter().filter_map(shrunk).filter(|own| own.is_certain);
    let mut shares: Vec<_> = certain.map(|own| own.share).collect();
    shares.sort_by(f64::total_cmp);
    shares
}

pub(super) fn has_decayed(tensor: &Tensor, certain: &[f64]) -> bool {
    if copy::has_decayed(tensor) {
        return true;
    }
    let Some(Shrunk { share, .. }) = shrunk(tensor) else { return false };
    let nearest = certain.get(certain.partition_point(|&other| other < share / SAME_DECAY));
    nearest.is_some_and(|&other| other <= share * SAME_DECAY)
}

pub(super) fn judge(case: &Case<'_>) -> Option<Answer> {
    if case.is_still || !has_decayed(case.tensor, &case.run.decays) {
        return None;
    }
    answer(
        State::DecayOnly,
        "weight decay shrank them and nothing else moved them, so their gradient was zero",
    )
}
