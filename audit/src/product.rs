//! The size of the product of an adapter's two factors, without forming it.

use gradzoo_common::files::FileError;

use crate::floats::{greatest, sum};
use crate::measure;
use crate::weight::Weight;

/// The work grows with the square of the rank, so the product of a larger one is not measured.
const MAX_RANK: usize = 1024;
/// Nor is that of a factor with more elements, since it is held in memory.
const MAX_FACTOR: usize = 1 << 24;

#[derive(Clone, Copy)]
pub(crate) struct Size {
    /// The L2 norm.
    pub(crate) norm: f64,
    pub(crate) count: usize,
}

impl Size {
    pub(crate) fn of(weight: &Weight) -> Result<Self, FileError> {
        Ok(Self { norm: measure::values(weight)?.norm, count: weight.count() })
    }
}

/// The inner size of `up × down`, if the two fit. A convolution's kernel counts as columns.
pub(crate) fn rank(up: &Weight, down: &Weight) -> Option<usize> {
    let rank = *down.shape.first()?;
    (down.shape.len() >= 2 && up.shape.get(1) == Some(&rank)).then_some(rank)
}

/// Uses ‖BA‖² = ⟨BᵀB, AAᵀ⟩. None if the two do not fit, or are empty, too large or not finite.
pub(crate) fn size(up: &Weight, down: &Weight) -> Result<Option<Size>, FileError> {
    let is_measurable = |factor: &Weight| (1..=MAX_FACTOR).contains(&factor.count());
    let Some(rank) =
        rank(up, down).filter(|&rank| rank <= MAX_RANK && is_measurable(up) && is_measurable(down))
    else {
        return Ok(None);
    };
    let (rows, columns) = (up.shape[0], down.count() / rank);
    if up.count() != rows * rank {
        return Ok(None);
    }
    let ((up, up_unit), (down, down_unit)) = (normalised(up)?, normalised(down)?);
    let up: Vec<f32> = (0..rank).flat_map(|column| up[column..].iter().step_by(rank).copied()).collect();
    let inner = |matrix: &[f32], length: usize, first: usize, second: usize| {
        sum(&matrix[first * length..][..length], &matrix[second * length..][..length], |left, right| {
            left * right
        })
    };
    let mut squares = 0.0;
    for first in 0..rank {
        for second in 0..=first {
            let times = if first == second { 1.0 } else { 2.0 };
            squares += times * inner(&up, rows, first, second) * inner(&down, columns, first, second);
        }
    }
    let size = Size { norm: squares.max(0.0).sqrt() * up_unit * down_unit, count: rows * columns };
    Ok(squares.is_finite().then_some(size))
}

/// The elements over the largest of them, so that no square overflows, and that largest.
fn normalised(factor: &Weight) -> Result<(Vec<f32>, f64), FileError> {
    let mut values = factor.floats()?;
    let unit = greatest(&values, &values, |value, _| value.abs()).max(f32::MIN_POSITIVE.into());
    for value in &mut values {
        *value /= unit as f32;
    }
    Ok((values, unit))
}
