//! All of a linear layer in one pass over its output: the bias, the product, the adapter and the rounding to bf16.

use std::mem::MaybeUninit;

use super::matrix::{Matrix, PANEL, Panels, Tile};
use super::product::{Band, Factors, Scratch};
use super::stored::{Kept, narrowed};
use super::{spread, vectorised, written};

/// A row for each row of the result, plus a product, plus one of a small depth.
pub(crate) struct Affine<'a> {
    pub(crate) shape: [usize; 2],
    pub(crate) bias: Option<&'a [f32]>,
    pub(crate) factors: Factors<'a>,
    pub(crate) thin: Option<[Matrix<'a>; 2]>,
}

impl Affine<'_> {
    pub(crate) fn result(&self, is_bf16: bool) -> Kept {
        if is_bf16 { Kept::Bf16(self.converted(narrowed)) } else { Kept::F32(self.converted(|sum| sum)) }
    }

    #[allow(unsafe_code, reason = "the result is not cleared before it is written")]
    fn converted<T: Send>(&self, convert: impl Fn(f32) -> T + Sync) -> Vec<T> {
        let ([rows, columns], tiling) = (self.shape, self.factors.tiling(self.shape));
        let work = |(scratch, [sums, thin_panels]): &mut (Scratch, [Panels; 2]),
                    (place, mut out): ([usize; 2], Tile<'_, MaybeUninit<T>>)| {
            let ([row, column], [height, width]) = (place, out.shape);
            let sums = Tile::new(sums.resized(height, width), width.next_multiple_of(PANEL)).narrowed(width);
            if let Some([_, right]) = self.thin {
                right.part(0..right.shape[0], column..column + width).pack(thin_panels);
            }
            self.factors.add_to_tile(sums, place, &tiling, scratch, |band| match band {
                Band::Begins(sums) => begin(sums, self.bias.map(|bias| &bias[column..][..width])),
                Band::IsDone(band, mut sums) => {
                    if let Some([left, _]) = self.thin {
                        let left = left.part(row + band.start..row + band.end, 0..left.shape[1]);
                        sums.part(0..band.len(), 0..width).multiply(left, thin_panels.get(), true);
                    }
                    store(sums, out.part(band, 0..width), &convert);
                }
            });
        };
        // SAFETY: the tiles cover the result, and each band of a tile is stored once its sums are done.
        unsafe {
            written(rows * columns, |out| {
                spread(tiling.cost, Tile::new(out, columns).grid(tiling.tile), work)
            })
        }
    }
}

fn begin(mut sums: Tile<'_>, bias: Option<&[f32]>) {
    for row in 0..sums.shape[0] {
        match bias {
            Some(bias) => sums.row(row).copy_from_slice(bias),
            None => sums.row(row).fill(0.0),
        }
    }
}

fn store<T>(mut sums: Tile<'_>, mut out: Tile<'_, MaybeUninit<T>>, convert: impl Fn(f32) -> T) {
    vectorised(
        #[inline(always)]
        || {
            for row in 0..out.shape[0] {
                for (out, &mut sum) in out.row(row).iter_mut().zip(sums.row(row)) {
                    out.write(convert(sum));
                }
            }
        },
    );
}
