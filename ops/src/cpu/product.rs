//! The product of two matrices, in blocks that fit the caches.
//!
//! A factor need not be in memory as a matrix. That is what a library's product cannot do: a convolution gathers
//! its patches straight into panels, and a linear layer's weight is read where it lies.

use std::ops::Range;

use super::matrix::{Matrix, PANEL, Panels, Tile};
use super::pairs::Arithmetic;
use super::{spread, stretches, zeros};

/// How much of the right factor is laid out at once, in elements. It stays in the second-level cache.
const BLOCK: usize = 1 << 16;
const MOST_COLUMNS: usize = 5 * PANEL;
const MOST_ROWS: usize = 1536;
/// The rows of the left factor that are asked for at once.
const BAND: usize = 48;

pub(crate) trait Left: Sync {
    fn depth(&self) -> usize;

    /// What the blocks of depth must be multiples of.
    fn grain(&self) -> usize {
        1
    }

    fn block<'a>(&'a self, rows: Range<usize>, depth: Range<usize>, scratch: &'a mut Panels) -> Matrix<'a>;

    /// That block in pairs, if it lies so in memory.
    fn block_of_pairs(&self, _rows: Range<usize>, _depth: Range<usize>) -> Option<Matrix<'_>> {
        None
    }
}

pub(crate) trait Right: Sync {
    fn lay_out(&self, depth: Range<usize>, columns: Range<usize>, panels: &mut Panels);

    /// The same in pairs. It says whether it has done so, which it does only if it need not go through f32.
    fn lay_out_pairs(&self, _depth: Range<usize>, _columns: Range<usize>, _panels: &mut Panels) -> bool {
        false
    }
}

impl Left for Matrix<'_> {
    fn depth(&self) -> usize {
        self.shape[1]
    }

    fn block<'a>(&'a self, rows: Range<usize>, depth: Range<usize>, scratch: &'a mut Panels) -> Matrix<'a> {
        self.part(rows, depth).compact(scratch)
    }
}

impl Right for Matrix<'_> {
    fn lay_out(&self, depth: Range<usize>, columns: Range<usize>, panels: &mut Panels) {
        self.part(depth, columns).pack(panels);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Factors<'a> {
    pub(crate) left: &'a dyn Left,
    pub(crate) right: &'a dyn Right,
    pub(crate) arithmetic: Arithmetic,
}

/// How a product is cut into tasks.
pub(super) struct Tiling {
    pub(super) tile: [usize; 2],
    /// The depth of a block. Only this decides the order of the sums.
    stride: usize,
    pub(super) cost: usize,
}

#[derive(Default)]
pub(super) struct Scratch {
    left: Panels,
    right: Panels,
    spare: Panels,
}

/// The rows of a tile whose turn it is, and how far their sums have come.
pub(super) enum Band<'a> {
    Begins(Tile<'a>),
    /// With the rows' place in the tile.
    IsDone(Range<usize>, Tile<'a>),
}

impl<'a> Factors<'a> {
    pub(crate) fn in_f32(left: &'a dyn Left, right: &'a dyn Right) -> Self {
        Self { left, right, arithmetic: Arithmetic::F32 }
    }

    /// Their product, which has this `shape`.
    pub(crate) fn product(self, [rows, columns]: [usize; 2]) -> Vec<f32> {
        let mut out = zeros(rows * columns);
        self.add_to(&mut out, columns);
        out
    }

    /// Adds their product to `out`, whose rows have this many `columns`.
    pub(crate) fn add_to(self, out: &mut [f32], columns: usize) {
        let tiling = self.tiling([out.len() / columns, columns]);
        spread(tiling.cost, Tile::new(out, columns).grid(tiling.tile), |scratch, (place, tile)| {
            self.add_to_tile(tile, place, &tiling, scratch, |_| {});
        });
    }

    pub(super) fn tiling(self, [rows, columns]: [usize; 2]) -> Tiling {
        let (depth, threads) = (self.left.depth(), rayon::current_num_threads());
        let width_of = |strips: usize| columns.div_ceil(strips).next_multiple_of(PANEL);
        let mut width = width_of(columns.div_ceil(MOST_COLUMNS));
        let in_a_place = if self.arithmetic == Arithmetic::Pairs { 2 } else { 1 };
        let blocks = depth.div_ceil(in_a_place * (BLOCK / width).min(512));
        let stride = depth.div_ceil(blocks).next_multiple_of(in_a_place * self.left.grain());
        // The second term is for reading the factors, which is all the time of a thin product.
        let cost = (2 * rows * columns / 16 + 4 * (rows + columns)) * depth;
        // A single band is not cut, so two threads share its columns.
        if rows <= BAND && cost >= super::SMALL {
            width = width.min(width_of(2));
        }
        let strips = columns.div_ceil(width);
        let mut cuts = rows.div_ceil(MOST_ROWS);
        while cost >= super::SMALL
            && !(cuts * strips).is_multiple_of(threads)
            && cuts * strips < 8 * threads
            && rows / cuts > BAND
        {
            cuts += 1;
        }
        Tiling { tile: [rows.div_ceil(cuts).next_multiple_of(6), width], stride, cost }
    }

    /// Adds the part of their product that begins at this place. `visit` gets each band while it is in the cache.
    pub(super) fn add_to_tile(
        self,
        mut tile: Tile<'_>,
        [row, column]: [usize; 2],
        tiling: &Tiling,
        scratch: &mut Scratch,
        mut visit: impl FnMut(Band<'_>),
    ) {
        let ([height, width], depth) = (tile.shape, self.left.depth());
        for levels in stretches(depth, tiling.stride) {
            self.lay_out_right(levels.clone(), column..column + width, scratch);
            for band in stretches(height, BAND) {
                if levels.start == 0 {
                    visit(Band::Begins(tile.part(band.clone(), 0..width)));
                }
                let rows = row + band.start..row + band.end;
                self.add_block(tile.part(band.clone(), 0..width), rows, levels.clone(), scratch);
                if levels.end == depth {
                    visit(Band::IsDone(band.clone(), tile.part(band, 0..width)));
                }
            }
        }
    }

    fn lay_out_right(
        self,
        levels: Range<usize>,
        columns: Range<usize>,
        Scratch { right, spare, .. }: &mut Scratch,
    ) {
        let is_in_pairs = self.arithmetic == Arithmetic::Pairs;
        if !(is_in_pairs && self.right.lay_out_pairs(levels.clone(), columns.clone(), right)) {
            self.right.lay_out(levels.clone(), columns, right);
            self.arithmetic.prepare(right, levels.len(), spare);
        }
    }

    fn add_block(self, out: Tile<'_>, rows: Range<usize>, levels: Range<usize>, scratch: &mut Scratch) {
        let (Scratch { left, right, spare }, is_in_pairs) = (scratch, self.arithmetic == Arithmetic::Pairs);
        let block = match self.left.block_of_pairs(rows.clone(), levels.clone()) {
            Some(block) if is_in_pairs => block,
            _ => self.arithmetic.left(self.left.block(rows, levels, left), spare),
        };
        self.arithmetic.multiply(out, block, right.get(), true);
    }
}

/// The sum of all `rows` of a matrix with this many `columns`.
pub(crate) fn column_sums(matrix: &dyn Right, [rows, columns]: [usize; 2]) -> Vec<f32> {
    Factors::in_f32(&Matrix::new(&vec![1.0; rows], rows), matrix).product([1, columns])
}

/// `[batch, rows, columns]` to `[batch, columns, rows]`.
pub(crate) fn transpose(values: &[f32], rows: usize, columns: usize) -> Vec<f32> {
    const SIDE: usize = 64;
    let mut out = zeros(values.len());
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
