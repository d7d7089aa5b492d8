//! Are the earlier weights only a narrower copy of the run's start? Then a frozen tensor differs by the rounding of the
//! narrow type, spread evenly over a step. Slight training of gains stays within that too, but not evenly.

use super::average::{IN_PROPORTION, LARGEST_DRIFT};
use crate::audit::facts::{Residue, Tensor};

/// The mean square of errors that are spread evenly over one step.
const EVEN: f64 = 1.0 / 12.0;
/// Over n elements that mean has a relative deviation of 0.9 / √n. This allows five and a half of them.
const CHANCE: f64 = 5.0;
/// However many there are, ties and a second rounding shift its logarithm by less than this.
const BIAS: f64 = 0.1;
/// Equal steps that are as long as the rounding of a matrix take its smallest elements out of theirs.
const MANY: usize = 64;
/// With this many, they take some of them far beyond the drift of an average too.
const VERY_MANY: usize = 1024;

fn residue(tensor: &Tensor) -> Option<Residue> {
    tensor.difference().filter(|own| !own.is_cast)?.residue
}

/// The largest share by which an element changed beyond its rounding.
fn excess(residue: Residue) -> f64 {
    residue.share.least.max(-residue.share.most).max(0.0)
}

/// How much larger the differences are than even rounding. Chance explains -1 to 1.
fn unevenness(tensor: &Tensor, residue: Residue) -> f64 {
    let count = tensor.values.map_or(1, |values| values.count);
    (residue.mean_square / EVEN).ln() / (BIAS + CHANCE / (count as f64).sqrt())
}

/// The steps of a few elements can be even by chance, so those that should have trained are taken to have.
fn is_even(tensor: &Tensor, residue: Residue) -> bool {
    let has_many = tensor.values.is_some_and(|values| values.count >= MANY);
    (has_many || tensor.is_expected != Some(true)) && unevenness(tensor, residue).abs() <= 1.0
}

/// That of a matrix whose differences are as large as rounding, and too well in proportion to be steps.
fn certain_residue(tensor: &Tensor) -> Option<Residue> {
    let (own, values) = residue(tensor).zip(tensor.values)?;
    let enough = if excess(own) == 0.0 { MANY } else { VERY_MANY };
    (values.is_matrix && values.count >= enough && unevenness(tensor, own) >= -1.0).then_some(own)
}

/// Whether it is its original, less one share of each element that is beyond an average's drift.
pub(super) fn has_decayed(tensor: &Tensor) -> bool {
    certain_residue(tensor).is_some_and(|own| {
        own.share.least > LARGEST_DRIFT && own.share.least <= own.share.most + LARGEST_DRIFT
    })
}

/// For each tensor, whether it is the same numbers in two types, but for the drift of an average.
///
/// Uneven differences count as training only if no matrix is such a copy, and something else left its rounding.
pub(super) fn copies(tensors: &[Tensor]) -> Vec<bool> {
    let certain = tensors.iter().filter_map(certain_residue).map(excess);
    let farthest = certain.filter(|&excess| excess <= LARGEST_DRIFT).reduce(f64::max);
    let fits = |residue: Residue| excess(residue) == 0.0;
    let mut differences = tensors.iter().filter_map(Tensor::difference);
    let all_fit = differences.all(|own| own.is_cast || own.residue.is_some_and(fits));
    let is_copy = |tensor: &Tensor| {
        let Some(own) = residue(tensor) else { return false };
        match farthest {
            Some(farthest) => excess(own) <= LARGEST_DRIFT.min(IN_PROPORTION * farthest),
            None => fits(own) && (all_fit || is_even(tensor, own)),
        }
    };
    tensors.iter().map(is_copy).collect()
}
