//! The numbers of one tensor, and of its difference from an earlier version, from pieces of both.

use std::ops::Range;

use gradzoo_common::files::FileError;
use gradzoo_verdicts::audit::facts::{Difference, Values};

use crate::floats::{Format, squares};
use crate::movement::Movement;
use crate::weight::Weight;

/// The elements of a piece. It stays in the processor's cache while it is measured.
const PIECE: usize = 1 << 16;

pub(crate) fn values(weight: &Weight) -> Result<Values, FileError> {
    let (mut values, mut own) = (no_values(weight), Vec::new());
    for piece in pieces(weight.count(), weight.is_streamed()) {
        weight.read(piece, &mut own)?;
        add_values(&mut values, &own);
    }
    Ok(values)
}

/// The two have equally many elements.
pub(crate) fn difference(before: &Weight, after: &Weight) -> Result<(Values, Difference), FileError> {
    let (mut values, mut was, mut now) = (no_values(after), Vec::new(), Vec::new());
    let mut movement = Movement::new(
        Format::of(before.stored.element()),
        Format::of(after.stored.element()),
        values.is_matrix,
    );
    for piece in pieces(after.count(), before.is_streamed() && after.is_streamed()) {
        before.read(piece.clone(), &mut was)?;
        after.read(piece, &mut now)?;
        let squares_after = add_values(&mut values, &now);
        movement.add(&was, &now, squares_after);
    }
    Ok((values, movement.finish()))
}

fn pieces(count: usize, is_streamed: bool) -> impl Iterator<Item = Range<usize>> {
    let length = if is_streamed { PIECE } else { count.max(1) };
    (0..count).step_by(length).map(move |start| start..count.min(start + length))
}

fn no_values(weight: &Weight) -> Values {
    Values {
        count: weight.count(),
        is_matrix: weight.shape.len() >= 2,
        bits: 8 * weight.stored.element().size(),
        epsilon: Format::of(weight.stored.element()).epsilon.into(),
        is_broken: false,
        is_zero: true,
        is_one: true,
        norm: 0.0,
    }
}

/// Returns the sum of the squares of the piece.
fn add_values(values: &mut Values, piece: &[f32]) -> f64 {
    let squares = squares(piece, piece, |value, _| value);
    values.is_broken |= !squares.is_finite();
    values.is_zero &= squares == 0.0;
    values.is_one = values.is_one && piece.iter().all(|&value| value == 1.0);
    values.norm = values.norm.hypot(squares.sqrt());
    squares
}
