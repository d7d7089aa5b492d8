//! What the forward and the backward pass do alike: loading tokens, multiplying them, and writing sums.

use cubecl::prelude::*;

use super::plan::{Plan, Sizes};
use crate::gpu::tiles::{Panel, Step, Sums};

/// A cube's head, and a unit's place in it.
#[derive(CubeType)]
pub(super) struct Seat {
    pub(super) sample: usize,
    head: usize,
    /// The cube's first owner.
    pub(super) first: usize,
    /// From there to the team's first.
    team: usize,
    /// From there to the owner whose scores this unit takes.
    pub(super) row: usize,
    pub(super) lane: usize,
    #[cube(comptime)]
    plan: Plan,
}

#[cube]
impl Seat {
    pub(super) fn new(sizes: &Sizes, #[comptime] plan: Plan) -> Self {
        let (owned, lanes, unit) = (comptime!(plan.owned()), comptime!(plan.lanes()), UNIT_POS as usize);
        let cubes = sizes.owners.div_ceil(owned);
        Seat {
            sample: CUBE_POS / cubes / sizes.heads,
            head: CUBE_POS / cubes % sizes.heads,
            first: CUBE_POS % cubes * owned,
            team: unit / comptime!(plan.engine.team) * comptime!(plan.engine.side),
            row: unit / lanes,
            lane: unit % lanes,
            plan,
        }
    }

    /// Where this head of a `token` starts, in a tensor with this many `tokens` for each sample.
    fn start(&self, sizes: &Sizes, token: usize, tokens: usize) -> usize {
        ((self.sample * tokens + token) * sizes.heads + self.head) * sizes.width
    }

    /// Where the totals of a `query` are.
    pub(super) fn total(&self, sizes: &Sizes, query: usize, queries: usize) -> usize {
        (self.sample * queries + query) * sizes.heads + self.head
    }

    /// Fills a `panel` with this many `lines` of tokens from the `first` on, and with zeros beyond the tensor.
    pub(super) fn load<E: Float, N: Size>(
        &self,
        panel: &mut Panel<E, N>,
        values: &[Vector<E, N>],
        sizes: &Sizes,
        first: usize,
        tokens: usize,
        #[comptime] lines: usize,
    ) {
        let (size, units) = (N::value(), comptime!(self.plan.units()));
        let in_a_line = comptime!(self.plan.width / size);
        let turns = comptime!((lines * in_a_line).div_ceil(units));
        #[unroll(size > 1)]
        for turn in 0..turns {
            let index = UNIT_POS as usize + turn * units;
            let (line, place) = (index / in_a_line, index % in_a_line * size);
            if line < lines {
                if (first + line < tokens) & (place < sizes.width) {
                    panel.put(line, place, values[(self.start(sizes, first + line, tokens) + place) / size]);
                } else {
                    panel.put(line, place, Vector::zeroed());
                }
            }
        }
    }

    /// Writes the products of the team's `owners` with the `others` to `scores`.
    pub(super) fn multiply<E: Float, N: Size>(
        &self,
        owners: &Panel<E, N>,
        others: &Panel<E, N>,
        scores: &mut Shared<[f32]>,
    ) {
        let plan = comptime!(self.plan);
        let (side, stride) = (comptime!(plan.engine.side), comptime!(plan.stride()));
        let mut sums = Sums::new(1usize, comptime!(plan.streamed / side), comptime!(plan.engine));
        sums.add(
            owners,
            self.team,
            others,
            0usize,
            comptime!(Step { depth: plan.width, run_deep: [true; 2] }),
        );
        #[unroll]
        for j in 0..comptime!(plan.streamed / side) {
            sums.store(0usize, j, scores, self.team * stride + j * side, stride);
        }
    }

    /// Adds the `others` to the team's `sums`, by these `weights`.
    pub(super) fn mix<E: Float, N: Size>(
        &self,
        sums: &mut Sums,
        weights: &Panel<E, Const<1>>,
        others: &Panel<E, N>,
    ) {
        let step = comptime!(Step { depth: self.plan.streamed, run_deep: [true, false] });
        sums.add(weights, self.team, others, 0usize, step);
    }

    /// Whether this unit's owner and the `other` token are a query and a key that it sees.
    pub(super) fn meets(&self, sizes: &Sizes, other: usize, #[comptime] owns_keys: bool) -> bool {
        let owner = self.first + self.row;
        let mut meets = (other < sizes.others) & (owner < sizes.owners);
        if comptime!(self.plan.is_causal) {
            meets &= if owns_keys { owner <= other } else { other <= owner };
        }
        meets
    }

    /// Writes the team's `sums` times a `factor`, by way of the `scratch`.
    pub(super) fn write<E: Float>(
        &self,
        sums: &Sums,
        factor: f32,
        scratch: &mut Shared<[f32]>,
        out: &mut [E],
        sizes: &Sizes,
    ) {
        let plan = comptime!(self.plan);
        let (side, stride, lanes) =
            (comptime!(plan.engine.side), comptime!(plan.stride()), comptime!(plan.lanes()));
        let lane = UNIT_POS as usize % comptime!(plan.engine.team);
        #[unroll]
        for j in 0..comptime!(plan.width / side) {
            sync_cube();
            sums.store(0usize, j, scratch, self.team * stride, stride);
            sync_cube();
            for turn in 0..comptime!(side / lanes) {
                let (row, x) = (self.team + lane / side + turn * lanes, lane % side);
                if (self.first + row < sizes.owners) & (j * side + x < sizes.width) {
                    let start = self.start(sizes, self.first + row, sizes.owners);
                    out[start + j * side + x] = E::cast_from(scratch[row * stride + x] * factor);
                }
            }
        }
    }
}
