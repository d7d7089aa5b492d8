//! A 3×3 convolution by Winograd's F(2×2, 3×3), with 16 products for four pixels in the place of 36.
//!
//! The 4×4 patch under each *square* of four output pixels, and each kernel, become 16 *terms*. Each term is one matrix
//! product over the channels. The transforms only add and halve, so it is as exact as the direct product, and a pixel
//! still depends on its own 3×3 patch alone. Larger squares would give up both.

use std::array::from_fn;
use std::ops::Range;

use super::matrix::{Matrix, PANEL, Panels, Tile};
use super::stored::Stored;
use super::{spread, stretches, vectorised};

const TERMS: usize = 16;
/// The most squares that are transformed at once.
const STRIP: usize = 4 * PANEL;
/// The most output channels of one task.
const BAND: usize = 48;
/// The most input channels of one product.
const DEPTH: usize = 128;
const LANES: usize = 16;

type Row = [f32; PANEL];

/// One image's convolution with a stride of 1.
pub(super) struct Winograd<'a> {
    /// `[outputs, inputs, 3, 3]`, or if it is turned `[inputs, outputs, 3, 3]`.
    pub(super) weight: Stored<'a>,
    /// Whether each kernel is turned by half a circle, as for the input's gradient.
    pub(super) is_turned: bool,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// Of the output.
    pub(super) size: [usize; 2],
}

#[derive(Default)]
struct Scratch {
    kernels: Panels,
    sums: Panels,
    /// One row of the weight, if that has to be widened.
    wide: Vec<f32>,
}

impl Winograd<'_> {
    /// Whether there are enough squares and channels to pay for the transforms.
    pub(super) fn pays(&self) -> bool {
        self.squares() >= 32 && self.inputs.min(self.outputs) >= 32
    }

    /// The size that the input must be padded to.
    pub(super) fn frame(&self) -> [usize; 2] {
        self.size.map(|side| side.next_multiple_of(2) + 2)
    }

    /// Adds the convolution of the `padded` image to `out`.
    pub(super) fn add_to(&self, out: &mut [f32], padded: &[f32]) {
        // Only this decides the order of the sums.
        let depth = self.inputs.div_ceil(self.inputs.div_ceil(DEPTH)).next_multiple_of(LANES);
        let strip = self.squares().div_ceil(self.squares().div_ceil(STRIP)).next_multiple_of(PANEL);
        let bands = self.outputs.div_ceil(BAND).next_multiple_of(rayon::current_num_threads());
        let (band, pixels) = (self.outputs.div_ceil(bands).next_multiple_of(6), self.size[0] * self.size[1]);
        let mut patches = Panels::default();
        for squares in stretches(self.squares(), strip) {
            let panels = Vec::from_iter(
                stretches(squares.len(), PANEL).map(|own| self.corners(squares.start + own.start, own.len())),
            );
            // For each panel and each block of input channels, `[TERMS, channels, PANEL]`.
            let rows = patches.resized(TERMS * self.inputs, squares.len()).as_chunks_mut().0;
            let blocks = rows.chunks_mut(TERMS * self.inputs).zip(&panels).flat_map(|(rows, corners)| {
                rows.chunks_mut(TERMS * depth).enumerate().map(move |(index, rows)| (index, rows, corners))
            });
            let cost = 2 * self.inputs * self.outputs * squares.len();
            spread(cost, blocks, |(), (index, rows, corners)| {
                vectorised(
                    #[inline(always)]
                    || self.transform_patches(padded, index * depth, corners, rows),
                );
            });
            spread(cost, out.chunks_mut(band * pixels).enumerate(), |scratch, (index, out)| {
                let band = index * band..index * band + out.len() / pixels;
                self.multiply(band, depth, patches.get(), &panels, scratch);
                let sums = scratch.sums.get().as_chunks().0;
                for (sums, corners) in sums.chunks(sums.len() / panels.len()).zip(&panels) {
                    vectorised(
                        #[inline(always)]
                        || self.transform_sums(sums, corners, out),
                    );
                }
            });
        }
    }

    fn squares(&self) -> usize {
        self.size[0].div_ceil(2) * self.size[1].div_ceil(2)
    }

    /// The first pixel of `count` squares, from the `first` on.
    fn corners(&self, first: usize, count: usize) -> Vec<[usize; 2]> {
        let across = self.size[1].div_ceil(2);
        (first..first + count).map(|square| [2 * (square / across), 2 * (square % across)]).collect()
    }

    /// Leaves the sums of a `band` of output channels in the scratch: for each panel, `[TERMS, band, PANEL]`.
    fn multiply(
        &self,
        band: Range<usize>,
        depth: usize,
        patches: &[f32],
        panels: &[Vec<[usize; 2]>],
        Scratch { kernels, sums, wide }: &mut Scratch,
    ) {
        let sums = sums.resized(TERMS * band.len(), panels.len() * PANEL);
        for levels in stretches(self.inputs, depth) {
            let (block, row) = if self.is_turned {
                ([levels.clone(), band.clone()], self.outputs)
            } else {
                ([band.clone(), levels.clone()], self.inputs)
            };
            let [height, width] = [block[0].len(), block[1].len()];
            // The extra line keeps the terms out of each other's place in the cache.
            let (step, own) = (width.next_multiple_of(LANES), height * width.next_multiple_of(LANES) + LANES);
            let kernels = &mut kernels.resized((TERMS * own).div_ceil(PANEL), PANEL)[..TERMS * own];
            vectorised(
                #[inline(always)]
                || {
                    for (index, first) in block[0].clone().map(|own| own * row + block[1].start).enumerate() {
                        let weights = |first: usize| 9 * first..9 * (first + width);
                        self.weight.prefetch(weights(first + 2 * row));
                        transform_kernels(
                            self.weight.get(weights(first), wide),
                            &mut kernels[index * step..],
                            own,
                        );
                    }
                },
            );
            for term in 0..TERMS {
                // Turning a kernel only swaps its outer terms.
                let turned = 4 * [3, 1, 2, 0][term / 4] + [3, 1, 2, 0][term % 4];
                let kernels = &kernels[own * if self.is_turned { turned } else { term }..][..height * step];
                let left = Matrix::new(kernels, step).part(0..height, 0..width);
                let left = if self.is_turned { left.transposed() } else { left };
                for (panel, corners) in panels.iter().enumerate() {
                    let right = (panel * self.inputs + levels.start) * TERMS + term * levels.len();
                    let out = &mut sums[(panel * TERMS + term) * band.len() * PANEL..][..band.len() * PANEL];
                    let out = Tile::new(out, PANEL).narrowed(corners.len());
                    out.multiply(left, &patches[right * PANEL..], levels.start > 0);
                }
            }
        }
    }

    /// Fills `rows` `[TERMS, channels]` from the channel `first` on.
    #[inline(always)]
    fn transform_patches(&self, padded: &[f32], first: usize, corners: &[[usize; 2]], rows: &mut [Row]) {
        let ([height, width], channels) = (self.frame(), rows.len() / TERMS);
        let mut lines = [[[0.0f32; 4]; PANEL]; 4];
        for (channel, plane) in padded.chunks(height * width).skip(first).take(channels).enumerate() {
            for (index, line) in lines.iter_mut().enumerate() {
                for (own, [y, x]) in line.iter_mut().zip(corners) {
                    own.copy_from_slice(&plane[(y + index) * width + x..][..4]);
                }
            }
            for (index, (a, b, sign)) in
                [(0, 2, -1.0), (1, 2, 1.0), (2, 1, -1.0), (1, 3, -1.0)].into_iter().enumerate()
            {
                let mut terms = [[0.0; PANEL]; 4];
                for square in 0..PANEL {
                    let line: [f32; 4] = from_fn(|x| lines[a][square][x] + sign * lines[b][square][x]);
                    terms[0][square] = line[0] - line[2];
                    terms[1][square] = line[1] + line[2];
                    terms[2][square] = line[2] - line[1];
                    terms[3][square] = line[1] - line[3];
                }
                for (x, terms) in terms.iter().enumerate() {
                    rows[(4 * index + x) * channels + channel] = *terms;
                }
            }
        }
    }

    /// Adds the pixels that one panel's `sums` `[TERMS, channels]` stand for to their planes in `out`.
    #[inline(always)]
    fn transform_sums(&self, sums: &[Row], corners: &[[usize; 2]], out: &mut [f32]) {
        let ([height, width], channels) = (self.size, sums.len() / TERMS);
        let halves = |[a, b, c, d]: [f32; 4]| [a + b + c, b - c - d];
        for (channel, plane) in out.chunks_mut(height * width).enumerate() {
            let terms: [&Row; TERMS] = from_fn(|term| &sums[term * channels + channel]);
            let mut lines = [[[0.0; 2]; PANEL]; 2];
            for square in 0..PANEL {
                let mut columns = [[0.0; 4]; 2];
                for x in 0..4 {
                    [columns[0][x], columns[1][x]] = halves([
                        terms[x][square],
                        terms[4 + x][square],
                        terms[8 + x][square],
                        terms[12 + x][square],
                    ]);
                }
                (lines[0][square], lines[1][square]) = (halves(columns[0]), halves(columns[1]));
            }
            // A run of squares side by side is a piece of two rows.
            let mut first = 0;
            while let Some(&[y, x]) = corners.get(first) {
                let run = (width - x).div_ceil(2).min(corners.len() - first);
                for (row, line) in plane[y * width..].chunks_mut(width).zip(&lines) {
                    let pairs = row[x..].iter_mut().zip(line[first..first + run].as_flattened());
                    pairs.for_each(|(out, value)| *out += value);
                }
                first += run;
            }
        }
    }
}

/// Writes the terms of some kernels to rows that begin `step` apart, and fills those up to whole lanes.
#[inline(always)]
fn transform_kernels(kernels: &[f32], rows: &mut [f32], step: usize) {
    let ((whole, rest), mut last) = (kernels.as_chunks::<{ 9 * LANES }>(), [0.0; 9 * LANES]);
    last[..rest.len()].copy_from_slice(rest);
    for (index, group) in whole.iter().chain((!rest.is_empty()).then_some(&last)).enumerate() {
        let along: [[f32; 3 * LANES]; 4] = transform_triples(group);
        for (x, column) in along.iter().enumerate() {
            for (y, terms) in transform_triples::<LANES>(column).iter().enumerate() {
                rows[(4 * y + x) * step + index * LANES..][..LANES].copy_from_slice(terms);
            }
        }
    }
}

/// The four terms of each of `N` rows or columns of a kernel.
#[inline(always)]
fn transform_triples<const N: usize>(taps: &[f32]) -> [[f32; N]; 4] {
    let mut terms = [[0.0; N]; 4];
    for (index, &[a, b, c]) in taps.as_chunks().0[..N].iter().enumerate() {
        terms[0][index] = a;
        terms[1][index] = 0.5 * (a + c + b);
        terms[2][index] = 0.5 * (a + c - b);
        terms[3][index] = c;
    }
    terms
}
