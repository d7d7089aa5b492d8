//! The product of two matrices, in blocks that fit the caches.
//!
//! A factor need not be in memory as a matrix. That is what a library's product cannot do: a convolution gathers
//! its patches straight into panels, and a linear layer's weight is read where it lies.

use std::ops::Range;

use super::matrix::{Matrix, PANEL, Panels, Tile};
use super::{spread, stretches};

/// How much of the right factor is laid out at once, in elements. It stays in the second-level cache.
const BLOCK: usize = 1 << 16;
const MOST_COLUMNS: usize = 5 * PANEL;
/// The rows of the left factor that are asked for at once.
const BAND: usize = 48;

pub(crate) trait Left: Sync {
    fn depth(&self) -> usize;

    /// What the blocks of depth must be multiples of.
    fn grain(&self) -> usize {
        1
    }

    fn block<'a>(&'a self, rows: Range<usize>, depth: Range<usize>, scratch: &'a mut Vec<f32>) -> Matrix<'a>;
}

pub(crate) trait Right: Sync {
    fn lay_out(&self, depth: Range<usize>, columns: Range<usize>, panels: &mut Panels);
}

impl Left for Matrix<'_> {
    fn depth(&self) -> usize {
        self.shape[1]
    }

    fn block<'a>(&'a self, rows: Range<usize>, depth: Range<usize>, scratch: &'a mut Vec<f32>) -> Matrix<'a> {
        let (height, block) = (rows.len(), self.part(rows, depth));
        if block.has_whole_rows() {
            return block;
        }
        scratch.resize(height * block.shape[1], 0.0);
        block.transposed().copy_to(scratch, height);
        Matrix::new(scratch, height).transposed()
    }
}

impl Right for Matrix<'_> {
    fn lay_out(&self, depth: Range<usize>, columns: Range<usize>, panels: &mut Panels) {
        self.part(depth, columns).pack(panels);
    }
}

/// Adds `left` times `right` to `out`, whose rows have this many `columns`.
pub(crate) fn add_product(out: &mut [f32], columns: usize, left: &dyn Left, right: &dyn Right) {
    let (rows, depth) = (out.len() / columns, left.depth());
    let width = columns.div_ceil(columns.div_ceil(MOST_COLUMNS)).next_multiple_of(PANEL);
    // Only this decides the order of the sums.
    let stride = depth.div_ceil(depth.div_ceil((BLOCK / width).min(512))).next_multiple_of(left.grain());
    let (strips, threads, cost) =
        (columns.div_ceil(width), rayon::current_num_threads(), 2 * rows * columns * depth / 16);
    let mut cuts = rows.div_ceil(1536);
    while cost >= super::SMALL
        && !(cuts * strips).is_multiple_of(threads)
        && cuts * strips < 8 * threads
        && rows / cuts > BAND
    {
        cuts += 1;
    }
    let tiles = Tile::new(out, columns).grid([rows.div_ceil(cuts).next_multiple_of(6), width]);
    spread(cost, tiles, |(panels, scratch): &mut (Panels, Vec<f32>), ([row, column], mut tile)| {
        let [height, width] = tile.shape;
        for levels in stretches(depth, stride) {
            right.lay_out(levels.clone(), column..column + width, panels);
            for band in stretches(height, BAND) {
                let block = left.block(row + band.start..row + band.end, levels.clone(), scratch);
                tile.part(band, 0..width).multiply(block, panels.get(), true);
            }
        }
    });
}

pub(crate) fn product(left: Matrix<'_>, right: Matrix<'_>) -> Vec<f32> {
    assert_eq!(left.shape[1], right.shape[0], "the factors must fit");
    let mut out = vec![0.0; left.shape[0] * right.shape[1]];
    add_product(&mut out, right.shape[1], &left, &right);
    out
}

/// The sum of all rows.
pub(crate) fn column_sums(values: &[f32], columns: usize) -> Vec<f32> {
    let ones = vec![1.0; values.len() / columns];
    product(Matrix::new(&ones, ones.len()), Matrix::new(values, columns))
}

/// `[batch, rows, columns]` to `[batch, columns, rows]`.
pub(crate) fn transpose(values: &[f32], rows: usize, columns: usize) -> Vec<f32> {
    const SIDE: usize = 64;
    let mut out = vec![0.0; values.len()];
    let pairs = values.chunks(rows * columns).zip(out.chunks_mut(rows * columns));
    let bands = pairs
        .flat_map(|(values, out)| out.chunks_mut(SIDE * rows).enumerate().map(move |band| (values, band)));
    spread(8 * values.len(), bands, |(), (values, (index, out))| {
        let band = index * SIDE..index * SIDE + out.len() / rows;
        for first in (0..rows).step_by(SIDE) {
            Matrix::new(values, columns)
                .transposed()
                .part(band.clone(), first..rows.min(first + SIDE))
                .copy_to(&mut out[first..], rows);
        }
    });
    out
}
