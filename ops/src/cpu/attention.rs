//! Attention in tiles, which never holds more than one tile of scores. The backward pass computes them again.
//!
//! A tile has a row for each key and a column for each query. So every vector runs along the queries, whatever the
//! width of a head, and the softmax needs no sum across a vector.

use std::ops::Range;

use super::elements::exp;
use super::matrix::{Matrix, PANEL, Panels, Tile};
use super::pairs::Arithmetic;
use super::{spread, stretches, vectorised, zeros};

/// The keys of a tile. Its queries are one panel.
const KEYS: usize = 96;
const LANES: usize = 16;

type Row = [f32; PANEL];

/// Queries `[batch, queries, heads * width]` on keys and values `[batch, keys, heads * width]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    pub(crate) queries: usize,
    pub(crate) keys: usize,
    pub(crate) heads: usize,
    pub(crate) width: usize,
    pub(crate) is_causal: bool,
    pub(crate) arithmetic: Arithmetic,
}

/// One head's keys and values, or their gradients. In the whole tensor its rows are too far apart to be prefetched.
type Compact = [Vec<f32>; 2];

/// One head's keys or values as a left factor that is ready: `[keys, width]`, or if it is turned `[width, keys]`.
#[derive(Clone, Copy)]
struct Ready<'a> {
    matrix: Matrix<'a>,
    is_turned: bool,
    arithmetic: Arithmetic,
}

impl Ready<'_> {
    /// Multiplies the part of it that belongs to the keys that are `seen`. Only a turned one adds to `out`.
    fn multiply(self, seen: Range<usize>, panel: &[f32], out: Tile<'_>) {
        let [rows, depth] = self.matrix.shape;
        let part = if self.is_turned {
            self.matrix.part(0..rows, self.arithmetic.levels(seen))
        } else {
            self.matrix.part(seen, 0..depth)
        };
        self.arithmetic.multiply(out, part, panel, self.is_turned);
    }
}

/// What a thread keeps for a head.
#[derive(Default)]
struct Memory {
    compact: Compact,
    ready: [Panels; 3],
    tile: Scratch,
}

#[derive(Default)]
struct Scratch {
    queries: Panels,
    scores: Panels,
    /// The output or the queries' gradient, `[width, queries]`.
    sums: Panels,
    gradient: Panels,
    slopes: Panels,
    query_rows: Panels,
    gradient_rows: Panels,
    spare: Panels,
}

/// What the backward pass takes for each query of a panel.
struct Softmax {
    highest: Row,
    inverse: Row,
    /// The mean of the weights' gradients.
    mean: Row,
}

impl Attention {
    /// The output, and for each query and head the highest score and the inverse of the softmax's denominator.
    pub(crate) fn forward(&self, [queries, keys, values]: [&[f32]; 3]) -> (Vec<f32>, Vec<f32>) {
        let (all, height) = (self.heads * self.width, 16 * PANEL);
        let (mut out, mut totals) = (zeros(queries.len()), vec![0.0; 2 * queries.len() / self.width]);
        let samples =
            out.chunks_mut(self.queries * all).zip(totals.chunks_mut(2 * self.queries * self.heads));
        let tasks = samples.enumerate().flat_map(|(sample, (out, totals))| {
            let tiles = Tile::new(out, all)
                .grid([height, self.width])
                .zip(Tile::new(totals, 2 * self.heads).grid([height, 2]));
            tiles.map(move |((place, out), (_, totals))| (sample, place, out, totals))
        });
        spread(self.cost(queries), tasks, |memory, (sample, [row, column], mut out, mut totals)| {
            let Memory { compact, ready: [for_keys, for_values, _], tile: scratch } = memory;
            let queries = self.head(queries, self.queries, sample, column);
            let [keys, values] = self.compact([keys, values], sample, column, compact);
            let (keys, values) = (self.ready(keys, false, for_keys), self.ready(values, true, for_values));
            for own in stretches(out.shape[0], PANEL) {
                let (first, count) = (row + own.start, own.len());
                self.lay_out_queries(queries.part(first..first + count, 0..self.width), scratch);
                scratch.sums.resized(self.width, count).fill(0.0);
                let (mut highest, mut total) = ([f32::MIN; PANEL], [0.0; PANEL]);
                for seen in self.visible(first + count) {
                    self.score(keys, seen.clone(), first..first + count, scratch);
                    let (scores, sums) = (rows(&mut scratch.scores), rows(&mut scratch.sums));
                    vectorised(
                        #[inline(always)]
                        || absorb(scores, count, &mut highest, &mut total, sums),
                    );
                    let weights = self.arithmetic.right(&scratch.scores, seen.len(), &mut scratch.spare);
                    values.multiply(seen, weights, columns(&mut scratch.sums, count));
                }
                for (query, index) in own.enumerate() {
                    let (inverse, sums) = (total[query].recip(), rows(&mut scratch.sums));
                    totals.row(index).copy_from_slice(&[highest[query], inverse]);
                    out.row(index).iter_mut().zip(sums).for_each(|(out, sums)| *out = sums[query] * inverse);
                }
            }
        });
        (out, totals)
    }

    /// The gradients of the queries, the keys and the values. Unless `all` are wanted, the last two stay zero.
    pub(crate) fn backward(
        &self,
        inputs: [&[f32]; 3],
        (out, totals): (&[f32], &[f32]),
        gradient: &[f32],
        all: bool,
    ) -> [Vec<f32>; 3] {
        let mut results = inputs.map(|input| zeros(input.len()));
        let mut lengths = [self.queries, self.keys, self.keys].into_iter();
        let [of_queries, of_keys, of_values] = results.each_mut().map(|result| {
            Tile::new(result, self.heads * self.width).grid([lengths.next().unwrap_or(1), self.width])
        });
        let tasks = of_queries.zip(of_keys.zip(of_values).map(|((_, keys), (_, values))| [keys, values]));
        spread(2 * self.cost(gradient), tasks, |(memory, sums): &mut (_, Compact), (place, shared)| {
            let Memory { compact, ready: [for_keys, for_turned, for_values], tile: scratch } = memory;
            let ([row, column], mut of_queries) = place;
            let sample = row / self.queries;
            let heads = [inputs[0], out, gradient].map(|own| self.head(own, self.queries, sample, column));
            let [keys, values] = self.compact([inputs[1], inputs[2]], sample, column, compact);
            let (turned_keys, values) =
                (self.ready(keys, true, for_turned), self.ready(values, false, for_values));
            let keys = self.ready(keys, false, for_keys);
            let mut sums = sums.each_mut().map(|sums| {
                sums.clear();
                sums.resize(self.keys * self.whole_width(), 0.0);
                Tile::new(sums, self.whole_width())
            });
            for own in stretches(self.queries, PANEL) {
                let (count, [queries, out, gradient]) =
                    (own.len(), heads.map(|all| all.part(own.clone(), 0..self.width)));
                self.lay_out_queries(queries, scratch);
                self.lay_out(gradient.transposed(), &mut scratch.gradient, &mut scratch.spare);
                if all {
                    self.lay_out(queries, &mut scratch.query_rows, &mut scratch.spare);
                    self.lay_out(gradient, &mut scratch.gradient_rows, &mut scratch.spare);
                }
                let totals = &totals[2 * ((row + own.start) * self.heads + column / self.width)..];
                let softmax = self.softmax(totals, out, gradient);
                scratch.sums.resized(self.width, count).fill(0.0);
                for seen in self.visible(own.end) {
                    self.score(keys, seen.clone(), own.clone(), scratch);
                    self.find_slopes(values, seen.clone(), count, &softmax, scratch);
                    let slopes = self.arithmetic.right(&scratch.slopes, seen.len(), &mut scratch.spare);
                    turned_keys.multiply(seen.clone(), slopes, columns(&mut scratch.sums, count));
                    if all {
                        self.add_to_shared(&mut sums, seen, count, scratch);
                    }
                }
                for (query, index) in own.enumerate() {
                    let sums = rows(&mut scratch.sums);
                    of_queries.row(index).iter_mut().zip(sums).for_each(|(out, sums)| *out = sums[query]);
                }
            }
            for (mut tile, mut sums) in shared.into_iter().zip(sums) {
                (0..self.keys).for_each(|key| tile.row(key).copy_from_slice(&sums.row(key)[..self.width]));
            }
        });
        results
    }

    /// The `totals` begin with those of the first query of this head.
    fn softmax(&self, totals: &[f32], out: Matrix<'_>, gradient: Matrix<'_>) -> Softmax {
        let [mut highest, mut inverse, mut mean] = [[0.0; PANEL]; 3];
        for (query, totals) in totals.chunks(2 * self.heads).take(out.shape[0]).enumerate() {
            (highest[query], inverse[query]) = (totals[0], totals[1]);
            mean[query] = gradient.row(query).iter().zip(out.row(query)).map(|(a, b)| a * b).sum();
        }
        Softmax { highest, inverse, mean }
    }

    /// Turns a tile of scores into weights, and finds the gradient of the unscaled scores.
    fn find_slopes(
        &self,
        values: Ready<'_>,
        seen: Range<usize>,
        count: usize,
        softmax: &Softmax,
        scratch: &mut Scratch,
    ) {
        scratch.slopes.resized(seen.len(), count);
        values.multiply(seen, scratch.gradient.get(), columns(&mut scratch.slopes, count));
        // A single key gets all of the weight whatever its score, and rounding must not hide that.
        let scale = if self.keys == 1 { 0.0 } else { self.scale() };
        let (scores, slopes) = (rows(&mut scratch.scores), rows(&mut scratch.slopes));
        vectorised(
            #[inline(always)]
            || differentiate(scores, slopes, count, softmax, scale),
        );
    }

    /// Adds what this `count` of queries give to the gradients of the keys and the values that are `seen`.
    fn add_to_shared(
        &self,
        sums: &mut [Tile<'_>; 2],
        seen: Range<usize>,
        count: usize,
        scratch: &mut Scratch,
    ) {
        let factors = [(&scratch.slopes, &scratch.query_rows), (&scratch.scores, &scratch.gradient_rows)];
        for (sums, (left, right)) in sums.iter_mut().zip(factors) {
            let left = Matrix::new(left.get(), PANEL).part(0..seen.len(), 0..count);
            let left = self.arithmetic.left(left, &mut scratch.spare);
            self.arithmetic.multiply(sums.part(seen.clone(), 0..self.whole_width()), left, right.get(), true);
        }
    }

    /// With the rest of the last vector, since whole ones are quicker to store. That rest holds anything.
    fn whole_width(&self) -> usize {
        self.width.next_multiple_of(LANES)
    }

    fn scale(&self) -> f32 {
        (self.width as f32).sqrt().recip()
    }

    fn cost(&self, queries: &[f32]) -> usize {
        queries.len() * self.keys / 2
    }

    /// The head that begins at `column`, of one sample that has `length` tokens.
    fn head<'a>(&self, all: &'a [f32], length: usize, sample: usize, column: usize) -> Matrix<'a> {
        Matrix::new(all, self.heads * self.width)
            .part(sample * length..(sample + 1) * length, column..column + self.width)
    }

    fn compact<'a>(
        &self,
        both: [&[f32]; 2],
        sample: usize,
        column: usize,
        memory: &'a mut Compact,
    ) -> [Matrix<'a>; 2] {
        for (all, memory) in both.into_iter().zip(&mut *memory) {
            memory.resize(self.keys * self.width, 0.0);
            self.head(all, self.keys, sample, column).copy_to(memory, self.width);
        }
        memory.each_ref().map(|memory| Matrix::new(memory, self.width))
    }

    fn ready<'a>(&self, head: Matrix<'a>, is_turned: bool, memory: &'a mut Panels) -> Ready<'a> {
        let matrix = self.arithmetic.left(if is_turned { head.transposed() } else { head }, memory);
        Ready { matrix, is_turned, arithmetic: self.arithmetic }
    }

    /// The tiles of keys that the queries before `end` see.
    fn visible(&self, end: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        stretches(if self.is_causal { self.keys.min(end) } else { self.keys }, KEYS)
    }

    fn lay_out(&self, right: Matrix<'_>, panels: &mut Panels, spare: &mut Panels) {
        right.pack(panels);
        self.arithmetic.prepare(panels, right.shape[0], spare);
    }

    /// They take the scale, unless pairs would round them a second time. Then the scores take it.
    fn lay_out_queries(&self, queries: Matrix<'_>, scratch: &mut Scratch) {
        self.lay_out(queries.transposed(), &mut scratch.queries, &mut scratch.spare);
        if self.arithmetic == Arithmetic::F32 {
            self.scale_columns(&mut scratch.queries, queries.shape[0]);
        }
    }

    fn scale_columns(&self, panel: &mut Panels, count: usize) {
        let scale = self.scale();
        vectorised(
            #[inline(always)]
            || {
                for row in rows(panel) {
                    row[..count].iter_mut().for_each(|value| *value *= scale);
                }
            },
        );
    }

    fn score(&self, keys: Ready<'_>, seen: Range<usize>, queries: Range<usize>, scratch: &mut Scratch) {
        scratch.scores.resized(seen.len(), queries.len());
        keys.multiply(seen.clone(), scratch.queries.get(), columns(&mut scratch.scores, queries.len()));
        if self.arithmetic == Arithmetic::Pairs {
            self.scale_columns(&mut scratch.scores, queries.len());
        }
        if self.is_causal {
            for (key, row) in seen.zip(rows(&mut scratch.scores)) {
                row[..key.saturating_sub(queries.start).min(PANEL)].fill(f32::NEG_INFINITY);
            }
        }
    }
}

fn rows(panel: &mut Panels) -> &mut [Row] {
    panel.get_mut().as_chunks_mut().0
}

/// The first `count` columns of a panel, and the rest of their lanes, since whole vectors are quicker to store.
fn columns(panel: &mut Panels, count: usize) -> Tile<'_> {
    Tile::new(panel.get_mut(), PANEL).narrowed(count.next_multiple_of(LANES))
}

/// Turns scores into weights that are relative to the highest score so far, and rescales what has been added up.
#[inline(always)]
fn absorb(scores: &mut [Row], count: usize, highest: &mut Row, total: &mut Row, sums: &mut [Row]) {
    let (mut shrinks, count) = ([0.0; PANEL], count.next_multiple_of(LANES).min(PANEL));
    for group in 0..count / LANES {
        let (old, mut sum) = (*lanes(highest, group), [0.0; LANES]);
        let mut new = old;
        for row in scores.iter_mut() {
            let row = lanes(row, group);
            new = std::array::from_fn(
                #[inline(always)]
                |lane| if row[lane] > new[lane] { row[lane] } else { new[lane] },
            );
        }
        for row in scores.iter_mut() {
            let row = lanes(row, group);
            for lane in 0..LANES {
                row[lane] = exp(row[lane] - new[lane]);
                sum[lane] += row[lane];
            }
        }
        let (shrink, total) = (lanes(&mut shrinks, group), lanes(total, group));
        for lane in 0..LANES {
            shrink[lane] = exp(old[lane] - new[lane]);
            total[lane] = total[lane] * shrink[lane] + sum[lane];
        }
        *lanes(highest, group) = new;
    }
    // With a fixed length here, the compiler vectorises across the rows, by slow gathers.
    for row in sums {
        for query in 0..count {
            row[query] *= shrinks[query];
        }
    }
}

/// Turns scores into weights, and the weights' gradients in `slopes` into those of the unscaled scores.
#[inline(always)]
fn differentiate(
    scores: &mut [Row],
    slopes: &mut [Row],
    count: usize,
    Softmax { highest, inverse, mean }: &Softmax,
    scale: f32,
) {
    let count = count.next_multiple_of(LANES).min(PANEL);
    for (scores, slopes) in scores.iter_mut().zip(slopes) {
        for query in 0..count {
            scores[query] = exp(scores[query] - highest[query]) * inverse[query];
            slopes[query] = scores[query] * (slopes[query] - mean[query]) * scale;
        }
    }
}

#[inline(always)]
fn lanes(row: &mut Row, group: usize) -> &mut [f32; LANES] {
    &mut row.as_chunks_mut().0[group]
}
