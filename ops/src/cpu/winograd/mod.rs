//! A 3×3 convolution by Winograd's methods: for each pixel 4 products with F(2×2, 3×3), and 2.25 with F(4×4, 3×3), not 9.
//!
//! The patch under each *square* of output pixels, and each kernel, become 16 or 36 *terms*. Each term is one matrix
//! product over the channels, with a column for each square of each image. So the number of images has a say in the
//! method, and with it in an image's last bits.

mod methods;
mod squares;
mod transforms;

use std::ops::Range;

use methods::{FourPixels, Method, TwoPixels};
use squares::Squares;
use transforms::LANES;

use super::matrix::{Matrix, PANEL, Panels, Tile};
use super::stored::Stored;
use super::{spread, stretches, vectorised};

/// The most output channels of one task.
const BAND: usize = 48;
/// The most input channels of one product.
const DEPTH: usize = 96;
/// With fewer squares, transforming the kernels takes longer than the products that it saves.
const FEWEST_SQUARES: usize = 32;
/// With fewer channels, the same holds for the patches and the sums.
const FEWEST_CHANNELS: usize = 32;
const FEWEST_CHANNELS_FOR_FOUR: usize = 128;

/// A convolution with a stride of 1. All pairs are height and width.
pub(super) struct Winograd<'a> {
    /// `[outputs, inputs, 3, 3]`, or if it is turned `[inputs, outputs, 3, 3]`.
    pub(super) weight: Stored<'a>,
    /// Whether each kernel is turned by half a circle, as for the input's gradient.
    pub(super) is_turned: bool,
    /// Whether squares of 4×4 will do, in which rounding lets a pixel see past its own patch.
    pub(super) may_blur: bool,
    pub(super) images: usize,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) input_size: [usize; 2],
    pub(super) output_size: [usize; 2],
    /// Above and to the left.
    pub(super) padding: [usize; 2],
}

#[derive(Default)]
struct Scratch {
    kernels: Panels,
    sums: Panels,
    /// One row of the weight, if that has to be widened.
    wide: Panels,
}

impl Winograd<'_> {
    /// Whether there are enough squares and channels to pay for the transforms.
    pub(super) fn pays(&self) -> bool {
        self.squares(2) >= FEWEST_SQUARES && self.inputs.min(self.outputs) >= FEWEST_CHANNELS
    }

    /// Adds the convolution of the images `x` to `out`.
    pub(super) fn add_to(&self, out: &mut [f32], x: &[f32]) {
        let is_wide = self.inputs.min(self.outputs) >= FEWEST_CHANNELS_FOR_FOUR;
        if self.may_blur && is_wide && self.squares(4) >= FEWEST_SQUARES {
            self.add_by::<4, 6, FourPixels>(out, x);
        } else {
            self.add_by::<2, 4, TwoPixels>(out, x);
        }
    }

    /// How many of this `side` cover the output.
    fn squares(&self, side: usize) -> usize {
        self.images * self.output_size[0].div_ceil(side) * self.output_size[1].div_ceil(side)
    }

    fn add_by<const M: usize, const N: usize, T: Method<M, N>>(&self, out: &mut [f32], x: &[f32]) {
        // Only this decides the order of the sums.
        let depth = self.inputs.div_ceil(self.inputs.div_ceil(DEPTH)).next_multiple_of(LANES);
        let all = self.squares(M);
        // The squares that are transformed at once. A band's sums for them stay in the second-level cache.
        let strip = all.div_ceil(all.div_ceil(8 * PANEL / M)).next_multiple_of(PANEL);
        let bands = self.outputs.div_ceil(BAND).next_multiple_of(rayon::current_num_threads());
        let band = self.outputs.div_ceil(bands).next_multiple_of(6);
        let sizes = [self.input_size, self.output_size];
        let [input_area, area] = sizes.map(|[height, width]| height * width);
        let mut patches = Panels::default();
        for numbers in stretches(all, strip) {
            let panel = |own: Range<usize>| {
                Squares::new(numbers.start + own.start..numbers.start + own.end, M, sizes, self.padding)
            };
            let panels = Vec::from_iter(stretches(numbers.len(), PANEL).map(panel));
            // For each panel and each block of input channels, `[N, N, channels, PANEL]`.
            let rows = patches.resized(N * N * self.inputs, numbers.len()).as_chunks_mut().0;
            let blocks = rows.chunks_mut(N * N * self.inputs).zip(&panels).flat_map(|(rows, squares)| {
                rows.chunks_mut(N * N * depth).enumerate().map(move |(index, rows)| (index, rows, squares))
            });
            let cost = N * N * self.inputs * self.outputs * numbers.len() / 8;
            spread(cost, blocks, |(), (index, rows, squares)| {
                let planes = |image: usize| &x[(image * self.inputs + index * depth) * input_area..];
                vectorised(
                    #[inline(always)]
                    || transforms::patches::<M, N, T>(planes, input_area, squares, rows),
                );
            });
            let tiles = Tile::new(out, self.outputs * area).grid([self.images, band * area]);
            spread(cost, tiles, |scratch, ([_, start], mut out)| {
                let outputs = start / area..(start + out.shape[1]) / area;
                self.multiply::<M, N, T>(outputs, depth, patches.get(), &panels, scratch);
                let sums = scratch.sums.get().as_chunks().0;
                for (sums, squares) in sums.chunks(sums.len() / panels.len()).zip(&panels) {
                    vectorised(
                        #[inline(always)]
                        || transforms::sums::<M, N, T>(sums, squares, &mut out),
                    );
                }
            });
        }
    }

    /// Leaves the sums of a `band` of output channels in the scratch: for each panel, `[N, N, band, PANEL]`.
    fn multiply<const M: usize, const N: usize, T: Method<M, N>>(
        &self,
        band: Range<usize>,
        depth: usize,
        patches: &[f32],
        panels: &[Squares],
        Scratch { kernels, sums, wide }: &mut Scratch,
    ) {
        let terms = N * N;
        let sums = sums.resized(terms * band.len(), panels.len() * PANEL);
        for levels in stretches(self.inputs, depth) {
            let (block, row) = if self.is_turned {
                ([levels.clone(), band.clone()], self.outputs)
            } else {
                ([band.clone(), levels.clone()], self.inputs)
            };
            let [height, width] = [block[0].len(), block[1].len()];
            // The extra line keeps the terms out of each other's place in the cache.
            let step = width.next_multiple_of(LANES);
            let term_step = height * step + LANES;
            let kernels =
                &mut kernels.resized((terms * term_step).div_ceil(PANEL), PANEL)[..terms * term_step];
            vectorised(
                #[inline(always)]
                || {
                    for (index, first) in block[0].clone().map(|own| own * row + block[1].start).enumerate() {
                        let weights = |first: usize| 9 * first..9 * (first + width);
                        self.weight.prefetch(weights(first + 2 * row));
                        let taps = self.weight.get(weights(first), wide);
                        transforms::kernels::<M, N, T>(
                            taps,
                            self.is_turned,
                            &mut kernels[index * step..],
                            term_step,
                        );
                    }
                },
            );
            for (panel, squares) in panels.iter().enumerate() {
                for term in 0..terms {
                    let left = Matrix::new(&kernels[term_step * term..][..height * step], step)
                        .part(0..height, 0..width);
                    let left = if self.is_turned { left.transposed() } else { left };
                    let right = &patches
                        [((panel * self.inputs + levels.start) * terms + term * levels.len()) * PANEL..];
                    let out = &mut sums[(panel * terms + term) * band.len() * PANEL..][..band.len() * PANEL];
                    let out = Tile::new(out, PANEL).narrowed(squares.count);
                    out.multiply_in_sequence(left, right, levels.start > 0);
                }
            }
        }
    }
}
