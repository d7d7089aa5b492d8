//! bf16 on a processor that computes in f32. Weights are widened a block at a time, so there is never a whole copy.

use std::ops::Range;

use super::matrix::{Matrix, Panels, prefetch_all};
use super::product::{Left, Right};
use super::{spread, vectorised};

/// The elements of one task.
const STRETCH: usize = 1 << 15;

/// Values in row-major order, in the type that they are kept in.
#[derive(Clone, Copy)]
pub(crate) enum Stored<'a> {
    F32(&'a [f32]),
    /// Each is the upper half of an f32.
    Bf16(&'a [u16]),
}

impl<'a> Stored<'a> {
    /// Some of them as f32, in the `scratch` if they have to be widened.
    #[inline(always)]
    pub(super) fn get<'s>(self, range: Range<usize>, scratch: &'s mut Vec<f32>) -> &'s [f32]
    where
        'a: 's,
    {
        match self {
            Self::F32(values) => &values[range],
            Self::Bf16(values) => {
                scratch.resize(range.len(), 0.0);
                widen_into(&values[range], scratch);
                scratch
            }
        }
    }

    /// Asks for some of them to be brought into the second-level cache, if it has those.
    #[inline(always)]
    pub(super) fn prefetch(self, range: Range<usize>) {
        match self {
            Self::F32(values) => prefetch_all(values.get(range).unwrap_or(&[])),
            Self::Bf16(values) => prefetch_all(values.get(range).unwrap_or(&[])),
        }
    }

    /// As rows of this many `columns`.
    pub(crate) fn matrix(self, columns: usize) -> StoredMatrix<'a> {
        StoredMatrix { values: self, columns, is_transposed: false }
    }
}

/// A factor of a product.
#[derive(Clone, Copy)]
pub(crate) struct StoredMatrix<'a> {
    values: Stored<'a>,
    /// Of the rows as they are stored.
    columns: usize,
    is_transposed: bool,
}

impl<'a> StoredMatrix<'a> {
    pub(crate) fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// A part of it as f32. `room` gives memory for that many values, and is asked only if they have to be widened.
    fn part(
        self,
        rows: Range<usize>,
        columns: Range<usize>,
        room: impl FnOnce(usize) -> &'a mut [f32],
    ) -> Matrix<'a> {
        let (rows, columns) = if self.is_transposed { (columns, rows) } else { (rows, columns) };
        let part = match self.values {
            Stored::F32(values) => Matrix::new(values, self.columns).part(rows, columns),
            Stored::Bf16(values) => {
                let wide = room(rows.len() * columns.len());
                vectorised(
                    #[inline(always)]
                    || {
                        for (row, wide) in rows.zip(wide.chunks_mut(columns.len())) {
                            let start = row * self.columns + columns.start;
                            self.values
                                .prefetch(start + 4 * self.columns..start + 4 * self.columns + wide.len());
                            widen_into(&values[start..], wide);
                        }
                    },
                );
                Matrix::new(wide, columns.len())
            }
        };
        if self.is_transposed { part.transposed() } else { part }
    }
}

impl Left for StoredMatrix<'_> {
    fn depth(&self) -> usize {
        assert!(!self.is_transposed, "a weight on the left is read along its rows");
        self.columns
    }

    fn block<'a>(&'a self, rows: Range<usize>, depth: Range<usize>, scratch: &'a mut Vec<f32>) -> Matrix<'a> {
        self.part(rows, depth, |count| {
            scratch.resize(count, 0.0);
            scratch
        })
    }
}

impl Right for StoredMatrix<'_> {
    fn lay_out(&self, depth: Range<usize>, columns: Range<usize>, panels: &mut Panels) {
        let mut scratch = Panels::default();
        self.part(depth, columns, |count| &mut scratch.resized(1, count)[..count]).pack(panels);
    }
}

#[inline(always)]
fn widened(value: u16) -> f32 {
    f32::from_bits(u32::from(value) << 16)
}

/// To the nearest, and from a tie to the even one. A NaN stays one.
#[inline(always)]
fn narrowed(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = if value.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) };
    (rounded >> 16) as u16
}

#[inline(always)]
fn widen_into(values: &[u16], wide: &mut [f32]) {
    for (wide, &value) in wide.iter_mut().zip(values) {
        *wide = widened(value);
    }
}

pub(crate) fn widen(values: &[u16]) -> Vec<f32> {
    converted(values, widened)
}

pub(crate) fn narrow(values: &[f32]) -> Vec<u16> {
    converted(values, narrowed)
}

#[allow(
    unsafe_code,
    reason = "clearing the result first, on one thread, takes longer than converting on all"
)]
fn converted<A: Copy + Sync, B: Send>(values: &[A], convert: impl Fn(A) -> B + Sync) -> Vec<B> {
    let mut all = Vec::with_capacity(values.len());
    let tasks = values.chunks(STRETCH).zip(all.spare_capacity_mut().chunks_mut(STRETCH));
    spread(8 * values.len(), tasks, |(), (values, out)| {
        vectorised(
            #[inline(always)]
            || {
                for (out, &value) in out.iter_mut().zip(values) {
                    out.write(convert(value));
                }
            },
        );
    });
    // SAFETY: the tasks have written one element for each of the values.
    unsafe { all.set_len(values.len()) };
    all
}

#[cfg(test)]
mod tests {
    use burn::tensor::bf16;

    use super::*;

    #[test]
    fn both_conversions_have_the_bits_of_burns() {
        let near = |upper: u32| {
            [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|lower| f32::from_bits(upper << 16 | lower))
        };
        let values = Vec::from_iter((0..=0xffff).flat_map(near));
        let rounded = narrow(&values);
        assert!(rounded.iter().zip(&values).all(|(&own, &value)| own == bf16::from_f32(value).to_bits()));
        let is_same = |(wide, &own): (&f32, &u16)| wide.to_bits() == bf16::from_bits(own).to_f32().to_bits();
        assert!(widen(&rounded).iter().zip(&rounded).all(is_same));
    }
}
