//! A factor of a product that may be in bf16. It is widened a block at a time, so there is never a whole copy.

use std::ops::Range;

use super::matrix::{Matrix, PANEL, Panels, ROWS_AHEAD};
use super::pairs::pair_rows;
use super::product::{Left, Right};
use super::stored::{Stored, widen_into};
use super::vectorised;

#[derive(Clone, Copy)]
pub(crate) struct StoredMatrix<'a> {
    values: Stored<'a>,
    /// Of the rows as they are stored.
    columns: usize,
    is_transposed: bool,
}

impl<'a> StoredMatrix<'a> {
    /// Rows of this many `columns`, one after the other.
    pub(crate) fn new(values: Stored<'a>, columns: usize) -> Self {
        Self { values, columns, is_transposed: false }
    }

    pub(crate) fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// The same, if it is in f32.
    fn as_matrix(self) -> Option<Matrix<'a>> {
        let Stored::F32(values) = self.values else { return None };
        let matrix = Matrix::new(values, self.columns);
        Some(if self.is_transposed { matrix.transposed() } else { matrix })
    }

    /// A part of it as f32, in the `scratch` if it has to be widened.
    fn part(self, rows: Range<usize>, columns: Range<usize>, scratch: &'a mut Panels) -> Matrix<'a> {
        let (rows, columns) = if self.is_transposed { (columns, rows) } else { (rows, columns) };
        let part = match self.values {
            Stored::F32(values) => Matrix::new(values, self.columns).part(rows, columns),
            Stored::Bf16(values) => {
                let wide = scratch.flat(rows.len() * columns.len());
                vectorised(
                    #[inline(always)]
                    || {
                        for (row, wide) in rows.zip(wide.chunks_mut(columns.len())) {
                            self.prefetch(row + ROWS_AHEAD, columns.clone());
                            widen_into(&values[row * self.columns + columns.start..], wide);
                        }
                    },
                );
                Matrix::new(wide, columns.len())
            }
        };
        if self.is_transposed { part.transposed() } else { part }
    }

    /// A part of the rows as they are stored, in pairs of neighbours, if it lies so.
    fn neighbours(self, rows: Range<usize>, columns: Range<usize>) -> Option<Matrix<'a>> {
        let Stored::Bf16(values) = self.values else { return None };
        let is_even = [self.columns, columns.start, columns.end].iter().all(|count| count.is_multiple_of(2));
        let pairs =
            bytemuck::try_cast_slice(values).ok().filter(|_| is_even && cfg!(target_endian = "little"))?;
        Some(Matrix::new(pairs, self.columns / 2).part(rows, columns.start / 2..columns.end / 2))
    }

    #[inline(always)]
    fn prefetch(self, row: usize, columns: Range<usize>) {
        self.values.prefetch(row * self.columns + columns.start..row * self.columns + columns.end);
    }
}

impl Left for StoredMatrix<'_> {
    fn depth(&self) -> usize {
        if self.is_transposed { self.values.len() / self.columns } else { self.columns }
    }

    fn block<'a>(&'a self, rows: Range<usize>, depth: Range<usize>, scratch: &'a mut Panels) -> Matrix<'a> {
        match self.as_matrix() {
            Some(matrix) => matrix.part(rows, depth).compact(scratch),
            None => self.part(rows, depth, scratch),
        }
    }

    fn block_of_pairs(&self, rows: Range<usize>, depth: Range<usize>) -> Option<Matrix<'_>> {
        if self.is_transposed { None } else { self.neighbours(rows, depth) }
    }
}

impl Right for StoredMatrix<'_> {
    fn lay_out(&self, depth: Range<usize>, columns: Range<usize>, panels: &mut Panels) {
        self.part(depth, columns, &mut Panels::default()).pack(panels);
    }

    fn lay_out_pairs(&self, depth: Range<usize>, columns: Range<usize>, panels: &mut Panels) -> bool {
        let Stored::Bf16(values) = self.values else { return false };
        if self.is_transposed {
            let Some(pairs) = self.neighbours(columns, depth) else { return false };
            pairs.transposed().pack(panels);
            return true;
        }
        let levels = depth.len().div_ceil(2);
        let out = panels.resized(levels, columns.len());
        vectorised(
            #[inline(always)]
            || {
                for (level, first) in depth.clone().step_by(2).enumerate() {
                    self.prefetch(first + ROWS_AHEAD, columns.clone());
                    self.prefetch(first + ROWS_AHEAD + 1, columns.clone());
                    for (panel, start) in columns.clone().step_by(PANEL).enumerate() {
                        let row = |row: usize| &values[row * self.columns..][start..columns.end];
                        let second = (first + 1 < depth.end).then(|| row(first + 1));
                        pair_rows(
                            row(first),
                            second,
                            |value| u32::from(value) << 16,
                            &mut out[(panel * levels + level) * PANEL..][..PANEL],
                        );
                    }
                }
            },
        );
        true
    }
}
