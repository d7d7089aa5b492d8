//! Patches and kernels to terms, and sums of their products to pixels. Each loop runs along a row, so that it vectorises.

#![allow(clippy::needless_range_loop, reason = "an index names the same place in several rows")]

use std::array::from_fn;
use std::hint::black_box;

use super::super::matrix::{PANEL, Tile};
use super::methods::Method;
use super::squares::Squares;

/// One term of one channel, for each square of a panel.
pub(super) type Row = [f32; PANEL];

/// The kernels that are transformed at once.
pub(super) const LANES: usize = 16;

/// Fills `rows` `[N, N, channels]`. `planes` gives an image's planes, each of this `area`, from the first channel on.
#[inline(always)]
pub(super) fn patches<'a, const M: usize, const N: usize, T: Method<M, N>>(
    planes: impl Fn(usize) -> &'a [f32],
    area: usize,
    squares: &Squares,
    rows: &mut [Row],
) {
    let channels = rows.len() / (N * N);
    // No piece covers the padding, so it stays zero.
    let mut halves = [[[[0.0f32; M]; PANEL]; N]; 2];
    let mut across = [[[0.0f32; PANEL]; N]; N];
    for channel in 0..channels {
        for (lines, pieces) in halves.iter_mut().zip(&squares.patches) {
            for piece in pieces {
                let pixels = &planes(piece.image)[channel * area + piece.in_plane..][..piece.in_line.len()];
                lines[piece.line].as_flattened_mut()[piece.in_line.clone()].copy_from_slice(pixels);
            }
        }
        for y in 0..N {
            let (first, last) = (&halves[0][y], &halves[1][y]);
            for square in 0..PANEL {
                let terms = T::patch_terms(from_fn(
                    #[inline(always)]
                    |x| if x < 2 { first[square][x] } else { last[square][x - 2] },
                ));
                for x in 0..N {
                    across[x][y][square] = terms[x];
                }
            }
        }
        for x in 0..N {
            let mut down = [[0.0f32; PANEL]; N];
            for square in 0..PANEL {
                let terms = T::patch_terms(column(&across[x], square));
                for y in 0..N {
                    down[y][square] = terms[y];
                }
            }
            for y in 0..N {
                rows[(N * x + y) * channels + channel] = down[y];
            }
        }
    }
}

/// Writes the terms of some kernels to rows that begin `step` apart, and fills those up to whole lanes.
#[inline(always)]
pub(super) fn kernels<const M: usize, const N: usize, T: Method<M, N>>(
    kernels: &[f32],
    is_turned: bool,
    rows: &mut [f32],
    step: usize,
) {
    let ((whole, rest), mut last) = (kernels.as_chunks::<{ 9 * LANES }>(), [0.0; 9 * LANES]);
    last[..rest.len()].copy_from_slice(rest);
    let (mut across, mut down) = ([[[0.0; LANES]; 3]; N], [[[0.0; LANES]; N]; N]);
    for (index, group) in whole.iter().chain((!rest.is_empty()).then_some(&last)).enumerate() {
        triples::<M, N, T, 3>(group, is_turned, &mut across);
        triples::<M, N, T, N>(across.as_flattened().as_flattened(), is_turned, &mut down);
        for x in 0..N {
            for y in 0..N {
                rows[(N * x + y) * step + index * LANES..][..LANES].copy_from_slice(&down[y][x]);
            }
        }
    }
}

/// The terms of rows or columns of kernels, of which there are some `GROUPS` of lanes.
#[inline(always)]
fn triples<const M: usize, const N: usize, T: Method<M, N>, const GROUPS: usize>(
    taps: &[f32],
    is_turned: bool,
    rows: &mut [[[f32; LANES]; GROUPS]; N],
) {
    for (index, &[a, b, c]) in taps.as_chunks().0[..GROUPS * LANES].iter().enumerate() {
        let terms = T::kernel_terms(if is_turned { [c, b, a] } else { [a, b, c] });
        for term in 0..N {
            rows[term].as_flattened_mut()[index] = terms[term];
        }
    }
    // If the compiler sees where the terms go, it takes the vectors apart into single numbers.
    black_box(rows);
}

/// Adds the pixels that one panel's `sums` `[N, N, channels]` stand for to `out`, which has a row of planes for each image.
#[inline(always)]
pub(super) fn sums<const M: usize, const N: usize, T: Method<M, N>>(
    sums: &[Row],
    squares: &Squares,
    out: &mut Tile<'_>,
) {
    let channels = sums.len() / (N * N);
    let area = out.shape[1] / channels;
    let mut down = [[[0.0f32; PANEL]; N]; M];
    let mut lines = [[[0.0f32; M]; PANEL]; M];
    for channel in 0..channels {
        for x in 0..N {
            let terms: [&Row; N] = from_fn(|y| &sums[(N * x + y) * channels + channel]);
            for square in 0..PANEL {
                let pixels = T::pixels(from_fn(
                    #[inline(always)]
                    |y| terms[y][square],
                ));
                for y in 0..M {
                    down[y][x][square] = pixels[y];
                }
            }
        }
        for y in 0..M {
            for square in 0..PANEL {
                lines[y][square] = T::pixels(column(&down[y], square));
            }
        }
        for piece in &squares.pixels {
            let pixels = &lines[piece.line].as_flattened()[piece.in_line.clone()];
            let out = &mut out.row(piece.image)[channel * area + piece.in_plane..][..pixels.len()];
            out.iter_mut().zip(pixels).for_each(|(out, pixel)| *out += pixel);
        }
    }
}

#[inline(always)]
fn column<const N: usize>(rows: &[Row; N], square: usize) -> [f32; N] {
    from_fn(
        #[inline(always)]
        |row| rows[row][square],
    )
}
