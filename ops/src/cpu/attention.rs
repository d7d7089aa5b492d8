//! Attention in tiles, which never holds more than one tile of scores. The backward pass computes them again.
//!
//! A tile has a row for each key and a column for each query. So every vector runs along the queries, whatever the
//! width of a head, and the softmax needs no sum across a vector.

use std::ops::Range;

use super::elements::exp;
use super::matrix::{Matrix, PANEL, Panels, Tile};
use super::{spread, stretches, vectorised};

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
}

/// One head's keys and values, or their gradients. In the whole tensor its rows are too far apart to be prefetched.
type Compact = [Vec<f32>; 2];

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
}

impl Attention {
    /// The output, and for each query and head the highest score and the inverse of the softmax's denominator.
    pub(crate) fn forward(&self, [queries, keys, values]: [&[f32]; 3]) -> (Vec<f32>, Vec<f32>) {
        let (all, height) = (self.heads * self.width, 16 * PANEL);
        let (mut out, mut totals) = (vec![0.0; queries.len()], vec![0.0; 2 * queries.len() / self.width]);
        let samples =
            out.chunks_mut(self.queries * all).zip(totals.chunks_mut(2 * self.queries * self.heads));
        let tasks = samples.enumerate().flat_map(|(sample, (out, totals))| {
            let tiles = Tile::new(out, all)
                .grid([height, self.width])
                .zip(Tile::new(totals, 2 * self.heads).grid([height, 2]));
            tiles.map(move |((place, out), (_, totals))| (sample, place, out, totals))
        });
        spread(
            self.cost(queries),
            tasks,
            |(scratch, compact): &mut (Scratch, Compact), (sample, [row, column], mut out, mut totals)| {
                let queries = self.head(queries, self.queries, sample, column);
                let [keys, values] = self.compact([keys, values], sample, column, compact);
                for own in stretches(out.shape[0], PANEL) {
                    let (first, count) = (row + own.start, own.len());
                    self.lay_out_queries(
                        queries.part(first..first + count, 0..self.width),
                        &mut scratch.queries,
                    );
                    scratch.sums.resized(self.width, count).fill(0.0);
                    let (mut highest, mut total) = ([f32::MIN; PANEL], [0.0; PANEL]);
                    for seen in self.visible(first + count) {
                        self.score(keys, seen.clone(), first..first + count, scratch);
                        let (scores, sums) = (rows(&mut scratch.scores), rows(&mut scratch.sums));
                        vectorised(
                            #[inline(always)]
                            || absorb(scores, count, &mut highest, &mut total, sums),
                        );
                        let values = values.part(seen, 0..self.width).transposed();
                        columns(&mut scratch.sums, count).multiply(values, scratch.scores.get(), true);
                    }
                    for (query, index) in own.enumerate() {
                        let (inverse, sums) = (total[query].recip(), rows(&mut scratch.sums));
                        totals.row(index).copy_from_slice(&[highest[query], inverse]);
                        out.row(index)
                            .iter_mut()
                            .zip(sums)
                            .for_each(|(out, sums)| *out = sums[query] * inverse);
                    }
                }
            },
        );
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
        let mut results = inputs.map(|input| vec![0.0; input.len()]);
        let lengths = [self.queries, self.keys, self.keys];
        let mut lengths = lengths.into_iter();
        let [of_queries, of_keys, of_values] = results.each_mut().map(|result| {
            Tile::new(result, self.heads * self.width).grid([lengths.next().unwrap_or(1), self.width])
        });
        let tasks = of_queries.zip(of_keys).zip(of_values);
        spread(
            2 * self.cost(gradient),
            tasks,
            |(scratch, compact, sums): &mut (Scratch, Compact, Compact),
             ((([row, column], mut of_queries), (_, keys_tile)), (_, values_tile))| {
                let (sample, width, scale) = (row / self.queries, 0..self.width, self.scale());
                let [queries, out, gradient] =
                    [inputs[0], out, gradient].map(|own| self.head(own, self.queries, sample, column));
                let [keys, values] = self.compact([inputs[1], inputs[2]], sample, column, compact);
                let [mut of_keys, mut of_values] = sums.each_mut().map(|sums| {
                    sums.clear();
                    sums.resize(self.keys * self.width, 0.0);
                    Tile::new(sums, self.width)
                });
                for own in stretches(self.queries, PANEL) {
                    let (count, [queries, gradient, out]) =
                        (own.len(), [queries, gradient, out].map(|all| all.part(own.clone(), width.clone())));
                    self.lay_out_queries(queries, &mut scratch.queries);
                    gradient.transposed().pack(&mut scratch.gradient);
                    if all {
                        queries.pack(&mut scratch.query_rows);
                        gradient.pack(&mut scratch.gradient_rows);
                    }
                    let [mut highest, mut inverse, mut mean] = [[0.0; PANEL]; 3];
                    for query in 0..count {
                        let at = 2 * ((row + own.start + query) * self.heads + column / self.width);
                        (highest[query], inverse[query]) = (totals[at], totals[at + 1]);
                        mean[query] =
                            gradient.row(query).iter().zip(out.row(query)).map(|(a, b)| a * b).sum();
                    }
                    // A single key gets all of the weight whatever its score, and rounding must not hide that.
                    let scale = if self.keys == 1 { 0.0 } else { scale };
                    scratch.sums.resized(self.width, count).fill(0.0);
                    for seen in self.visible(own.end) {
                        self.score(keys, seen.clone(), own.clone(), scratch);
                        scratch.slopes.resized(seen.len(), count);
                        columns(&mut scratch.slopes, count).multiply(
                            values.part(seen.clone(), width.clone()),
                            scratch.gradient.get(),
                            false,
                        );
                        let (scores, slopes) = (rows(&mut scratch.scores), rows(&mut scratch.slopes));
                        vectorised(
                            #[inline(always)]
                            || differentiate(scores, slopes, count, [&highest, &inverse, &mean], scale),
                        );
                        let keys = keys.part(seen.clone(), width.clone()).transposed();
                        columns(&mut scratch.sums, count).multiply(keys, scratch.slopes.get(), true);
                        if all {
                            let [weights, slopes] = [&scratch.scores, &scratch.slopes]
                                .map(|tile| Matrix::new(tile.get(), PANEL).part(0..seen.len(), 0..count));
                            of_keys.part(seen.clone(), width.clone()).multiply(
                                slopes,
                                scratch.query_rows.get(),
                                true,
                            );
                            of_values.part(seen, width.clone()).multiply(
                                weights,
                                scratch.gradient_rows.get(),
                                true,
                            );
                        }
                    }
                    for (query, index) in own.enumerate() {
                        of_queries
                            .row(index)
                            .iter_mut()
                            .zip(rows(&mut scratch.sums))
                            .for_each(|(out, sums)| *out = sums[query]);
                    }
                }
                for (mut tile, mut sums) in [(keys_tile, of_keys), (values_tile, of_values)] {
                    (0..self.keys).for_each(|key| tile.row(key).copy_from_slice(sums.row(key)));
                }
            },
        );
        results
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

    /// The tiles of keys that the queries before `end` see.
    fn visible(&self, end: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        stretches(if self.is_causal { self.keys.min(end) } else { self.keys }, KEYS)
    }

    fn lay_out_queries(&self, queries: Matrix<'_>, panel: &mut Panels) {
        queries.transposed().pack(panel);
        let scale = self.scale();
        rows(panel)
            .iter_mut()
            .for_each(|row| row[..queries.shape[0]].iter_mut().for_each(|value| *value *= scale));
    }

    fn score(&self, keys: Matrix<'_>, seen: Range<usize>, queries: Range<usize>, scratch: &mut Scratch) {
        scratch.scores.resized(seen.len(), queries.len());
        columns(&mut scratch.scores, queries.len()).multiply(
            keys.part(seen.clone(), 0..self.width),
            scratch.queries.get(),
            false,
        );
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
    [highest, inverse, mean]: [&Row; 3],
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
