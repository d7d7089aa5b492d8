//! The arithmetic of a row, which both norms have.

use cubecl::prelude::*;

use crate::gpu::sums::{across, total};

/// The mean and the variance of this cube's row, which has this many `elements`.
#[cube]
pub(super) fn row_moments<E: Float, N: Size>(x: &[Vector<E, N>], elements: usize) -> (f32, f32) {
    let (length, count) = (elements / N::value(), f32::cast_from(elements));
    let mut sum = Vector::<f32, N>::zeroed();
    for index in range_stepped(UNIT_POS as usize, length, CUBE_DIM as usize) {
        sum += Vector::cast_from(x[CUBE_POS * length + index]);
    }
    let mean = total(across(sum)) / count;
    let mut squares = Vector::<f32, N>::zeroed();
    for index in range_stepped(UNIT_POS as usize, length, CUBE_DIM as usize) {
        let offset = Vector::<f32, N>::cast_from(x[CUBE_POS * length + index]) - Vector::new(mean);
        squares += offset * offset;
    }
    (mean, total(across(squares)) / count)
}

#[cube]
pub(super) fn standardised<E: Float, N: Size>(x: Vector<E, N>, mean: f32, scale: f32) -> Vector<f32, N> {
    (Vector::<f32, N>::cast_from(x) - Vector::new(mean)) * Vector::new(scale)
}

/// From the gradient of the `normed` values to that of the input. `level` is its mean, and `slope` that of their product.
#[cube]
pub(super) fn centred<N: Size>(
    gradient: Vector<f32, N>,
    normed: Vector<f32, N>,
    slope: f32,
    level: f32,
    scale: f32,
) -> Vector<f32, N> {
    (gradient - Vector::new(level) - normed * Vector::new(slope)) * Vector::new(scale)
}
