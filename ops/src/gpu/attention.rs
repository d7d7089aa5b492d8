//! Flash attention, forward and backward: no score leaves shared memory.
//!
//! A cube owns some tokens of one head, and streams the others past them. The sums of tensor cores cannot be rescaled, so
//! the forward pass streams twice: for the softmax's denominators, and then for the output. The backward pass runs once
//! with the queries as owners and once with the keys, so that no two cubes add to one gradient.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::Buffer;
use super::buffer::grid;
use super::sums::across;
use super::tiles::{Engine, Panel, Step, Sums};
use crate::step::{Inputs, any};

/// The widest head whose sums fit in a unit's registers.
const WIDEST: usize = 160;
/// Below every score.
const LOWEST: f32 = -3.0e38;

/// What the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Plan {
    engine: Engine,
    /// Each owns a tile's side of tokens.
    teams: usize,
    /// The tokens that are streamed at once.
    streamed: usize,
    /// Of a head, in whole tiles.
    width: usize,
    is_causal: bool,
}

impl Plan {
    /// The largest that fits the device's shared memory.
    fn of(queries: &Buffer, width: usize, is_causal: bool) -> Option<Self> {
        let (engine, room) =
            (Engine::of(queries), queries.client().properties().hardware.max_shared_memory_size);
        let width = width.next_multiple_of(engine.side);
        let plans = [(4, 2), (2, 2), (2, 1), (1, 1)].map(|(teams, tiles)| Self {
            engine,
            teams,
            streamed: tiles * engine.side,
            width,
            is_causal,
        });
        plans.into_iter().find(|plan| width <= WIDEST && plan.bytes(queries.dtype().size()) <= room)
    }

    /// What the backward pass takes, with some to spare for alignment.
    fn bytes(self, size: usize) -> usize {
        let tokens = (self.owned() + self.streamed) * self.engine.stride(self.width);
        let weights = self.owned() * self.engine.stride(self.streamed);
        2 * (size * (tokens + weights) + 4 * self.owned() * self.stride()) + 512
    }

    fn owned(self) -> usize {
        self.teams * self.engine.side
    }

    fn units(self) -> usize {
        self.teams * self.engine.team
    }

    /// The units that share an owner's scores.
    fn lanes(self) -> usize {
        self.engine.team / self.engine.side
    }

    /// From one owner's scores to the next one's.
    fn stride(self) -> usize {
        self.streamed + 4
    }
}

#[derive(CubeType, CubeLaunch)]
struct Sizes {
    samples: usize,
    heads: usize,
    width: usize,
    owners: usize,
    others: usize,
    scale: f32,
    /// What the gradient of the scores is multiplied by.
    back_scale: f32,
}

/// See [`attention`](crate::nn::attention). None if the kernels do not take these tensors.
pub(crate) fn attention(
    [queries, keys, values]: [&Tensor<3>; 3],
    heads: usize,
    is_causal: bool,
) -> Option<Tensor<3>> {
    let (inputs, [Some(queries), Some(keys), Some(values)]) =
        Inputs::<Buffer, 3>::of_one_type([queries, keys, values].map(any))?
    else {
        return None;
    };
    let (samples, length, count) = (queries.dims()[0], queries.dims()[1], keys.dims()[1]);
    let (width, rows) = (queries.dims()[2] / heads, samples * heads * length);
    let plan = Plan::of(&queries, width, is_causal).filter(|_| Buffer::can_hold(4 * rows))?;
    let scale = (width as f32).sqrt().recip();
    // A single key has the weight 1 whatever its score, and rounding must not give that a gradient.
    let back_scale = if count == 1 { 0.0 } else { scale };
    let sizes =
        move |owners, others| SizesLaunch::new(samples, heads, width, owners, others, scale, back_scale);
    let cubes = move |owners: usize| grid(samples * heads * owners.div_ceil(plan.owned()));
    let (client, units, element) =
        (queries.client().clone(), CubeDim::new_1d(plan.units() as u32), queries.element());
    let size = plan.engine.vector_size(&queries, width);

    let (out, totals) = (queries.empty_like(), queries.empty([rows, 4], DType::F32));
    let [a, b, c] = [&queries, &keys, &values].map(Buffer::arg);
    forward::launch(
        &client,
        cubes(length),
        units,
        size,
        a,
        b,
        c,
        out.arg(),
        totals.arg(),
        sizes(length, count),
        plan,
        element,
    );

    let wanted = inputs.wanted;
    Some(inputs.attach_pass(out.clone(), move |gradient| {
        let (all, some) = (grid(rows.div_ceil(128)), CubeDim::new_1d(128));
        add_means::launch(
            &client,
            all,
            some,
            size,
            out.arg(),
            gradient.arg(),
            totals.arg(),
            sizes(length, count),
            element,
        );
        let pass = |owners: [&Buffer; 2], others: [&Buffer; 2], of_keys: bool| {
            let (first, tokens) = (owners[0].empty_like(), owners[0].dims()[1]);
            let second = if of_keys { first.empty_like() } else { first.empty([1], first.dtype()) };
            backward::launch(
                &client,
                cubes(tokens),
                units,
                size,
                owners[0].arg(),
                owners[1].arg(),
                others[0].arg(),
                others[1].arg(),
                totals.arg(),
                first.arg(),
                second.arg(),
                sizes(tokens, others[0].dims()[1]),
                of_keys,
                plan,
                element,
            );
            (first, second)
        };
        let (asking, answering) = ([&queries, &gradient], [&keys, &values]);
        let (of_keys, of_values) = (wanted[1] || wanted[2]).then(|| pass(answering, asking, true)).unzip();
        [wanted[0].then(|| pass(asking, answering, false).0), of_keys, of_values]
    }))
}

/// A cube's head, and a unit's place in it.
#[derive(CubeType)]
struct Seat {
    sample: usize,
    head: usize,
    /// The cube's first owner.
    first: usize,
    /// From there to the team's first.
    team: usize,
    /// From there to the owner whose scores this unit takes.
    row: usize,
    lane: usize,
    #[cube(comptime)]
    plan: Plan,
}

#[cube]
impl Seat {
    fn new(sizes: &Sizes, #[comptime] plan: Plan) -> Self {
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
    fn total(&self, sizes: &Sizes, query: usize, queries: usize) -> usize {
        (self.sample * queries + query) * sizes.heads + self.head
    }

    /// Fills a `panel` with this many `lines` of tokens from the `first` on, and with zeros beyond the tensor.
    fn load<E: Float, N: Size>(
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
    fn multiply<E: Float, N: Size>(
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
    fn mix<E: Float, N: Size>(&self, sums: &mut Sums, weights: &Panel<E, Const<1>>, others: &Panel<E, N>) {
        let step = comptime!(Step { depth: self.plan.streamed, run_deep: [true, false] });
        sums.add(weights, self.team, others, 0usize, step);
    }

    /// Whether this unit's owner and the `other` token are a query and a key that it sees.
    fn meets(&self, sizes: &Sizes, other: usize, #[comptime] owns_keys: bool) -> bool {
        let owner = self.first + self.row;
        let mut meets = (other < sizes.others) & (owner < sizes.owners);
        if comptime!(self.plan.is_causal) {
            meets = meets & if owns_keys { owner <= other } else { other <= owner };
        }
        meets
    }

    /// Writes the team's `sums` times a `factor`, by way of the `scratch`.
    fn write<E: Float>(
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

/// A query's totals are its highest score, one over its softmax's denominator, and the mean of its weights' gradient.
type Totals = Vector<f32, Const<4>>;

#[cube(launch)]
fn forward<E: Float, N: Size>(
    queries: &[Vector<E, N>],
    keys: &[Vector<E, N>],
    values: &[Vector<E, N>],
    out: &mut [E],
    totals: &mut [Totals],
    sizes: &Sizes,
    #[comptime] plan: Plan,
    #[define(E)] _type: ElemType,
) {
    let seat = Seat::new(sizes, plan);
    if seat.sample >= sizes.samples {
        terminate!();
    }
    let (owned, streamed, width) = (comptime!(plan.owned()), comptime!(plan.streamed), comptime!(plan.width));
    let (engine, lanes, stride) = (comptime!(plan.engine), comptime!(plan.lanes()), comptime!(plan.stride()));
    let mut own_queries = Panel::<E, N>::new(owned, width, engine);
    let mut some_keys = Panel::<E, N>::new(streamed, width, engine);
    let mut some_values = Panel::<E, N>::new(streamed, width, engine);
    let mut weights = Panel::<E, Const<1>>::new(owned, streamed, engine);
    let mut scores = Shared::<[f32]>::new_aligned_slice(comptime!(owned * stride), 32usize);
    let row = seat.row * stride;
    seat.load(&mut own_queries, queries, sizes, seat.first, sizes.owners, owned);

    let mut highest = LOWEST.runtime();
    let mut sum = 0.0f32;
    for first in range_stepped(0usize, sizes.others, streamed) {
        seat.load(&mut some_keys, keys, sizes, first, sizes.others, streamed);
        sync_cube();
        seat.multiply(&own_queries, &some_keys, &mut scores);
        sync_cube();
        let before = highest;
        #[unroll]
        for turn in 0..comptime!(streamed / lanes) {
            let x = seat.lane + turn * lanes;
            highest = highest.max(select(seat.meets(sizes, first + x, false), scores[row + x], LOWEST));
        }
        sum *= ((before - highest) * sizes.scale).exp();
        #[unroll]
        for turn in 0..comptime!(streamed / lanes) {
            let x = seat.lane + turn * lanes;
            sum += select(
                seat.meets(sizes, first + x, false),
                ((scores[row + x] - highest) * sizes.scale).exp(),
                0.0f32,
            );
        }
    }

    // The units that share a query put their parts together.
    sync_cube();
    scores[row + 2 * seat.lane] = highest;
    scores[row + 2 * seat.lane + 1] = sum;
    sync_cube();
    let mut whole = 0.0f32;
    #[unroll]
    for lane in 0..lanes {
        highest = highest.max(scores[row + 2 * lane]);
    }
    #[unroll]
    for lane in 0..lanes {
        whole += scores[row + 2 * lane + 1] * ((scores[row + 2 * lane] - highest) * sizes.scale).exp();
    }
    let share = 1.0 / whole;
    if (seat.lane == 0) & (seat.first + seat.row < sizes.owners) {
        let mut own = Totals::new(highest);
        own.insert(1usize, share);
        totals[seat.total(sizes, seat.first + seat.row, sizes.owners)] = own;
    }

    let mut sums = Sums::new(1usize, comptime!(width / engine.side), engine);
    for first in range_stepped(0usize, sizes.others, streamed) {
        sync_cube();
        seat.load(&mut some_keys, keys, sizes, first, sizes.others, streamed);
        seat.load(&mut some_values, values, sizes, first, sizes.others, streamed);
        sync_cube();
        seat.multiply(&own_queries, &some_keys, &mut scores);
        sync_cube();
        #[unroll]
        for turn in 0..comptime!(streamed / lanes) {
            let x = seat.lane + turn * lanes;
            let weight = ((scores[row + x] - highest) * sizes.scale).exp() * share;
            weights.put(
                seat.row,
                x,
                Vector::cast_from(select(seat.meets(sizes, first + x, false), weight, 0.0f32)),
            );
        }
        sync_cube();
        seat.mix(&mut sums, &weights, &some_values);
    }
    seat.write(&sums, 1.0f32, &mut scores, out, sizes);
}

/// The mean of the gradient of a query's weights is the product of its output and that one's gradient.
#[cube(launch)]
fn add_means<E: Float, N: Size>(
    out: &[Vector<E, N>],
    gradient: &[Vector<E, N>],
    totals: &mut [Totals],
    sizes: &Sizes,
    #[define(E)] _type: ElemType,
) {
    let (own, length) = (CUBE_POS * CUBE_DIM as usize + UNIT_POS as usize, sizes.width / N::value());
    if own < totals.len() {
        let mut sum = Vector::<f32, N>::zeroed();
        for index in own * length..(own + 1) * length {
            sum += Vector::<f32, N>::cast_from(out[index]) * Vector::cast_from(gradient[index]);
        }
        let mut all = totals[own];
        all.insert(2usize, across(sum));
        totals[own] = all;
    }
}

/// The tensors are the queries with the output's gradient, and the keys with the values. Either pair can be the owners.
/// The second result, the gradient of the values, is only written if the cube `owns_keys`.
#[cube(launch)]
fn backward<E: Float, N: Size>(
    owners: &[Vector<E, N>],
    with_owners: &[Vector<E, N>],
    others: &[Vector<E, N>],
    with_others: &[Vector<E, N>],
    totals: &[Totals],
    of_owners: &mut [E],
    of_values: &mut [E],
    sizes: &Sizes,
    #[comptime] owns_keys: bool,
    #[comptime] plan: Plan,
    #[define(E)] _type: ElemType,
) {
    let seat = Seat::new(sizes, plan);
    if seat.sample >= sizes.samples {
        terminate!();
    }
    let (owned, streamed, width) = (comptime!(plan.owned()), comptime!(plan.streamed), comptime!(plan.width));
    let (engine, lanes, stride) = (comptime!(plan.engine), comptime!(plan.lanes()), comptime!(plan.stride()));
    let mut own = Panel::<E, N>::new(owned, width, engine);
    let mut with_own = Panel::<E, N>::new(owned, width, engine);
    let mut some = Panel::<E, N>::new(streamed, width, engine);
    let mut with_some = Panel::<E, N>::new(streamed, width, engine);
    let mut weights = Panel::<E, Const<1>>::new(owned, streamed, engine);
    let mut of_scores = Panel::<E, Const<1>>::new(owned, streamed, engine);
    let mut scores = Shared::<[f32]>::new_aligned_slice(comptime!(owned * stride), 32usize);
    let mut of_weights = Shared::<[f32]>::new_aligned_slice(comptime!(owned * stride), 32usize);
    seat.load(&mut own, owners, sizes, seat.first, sizes.owners, owned);
    seat.load(&mut with_own, with_owners, sizes, seat.first, sizes.owners, owned);

    let mut sums = Sums::new(1usize, comptime!(width / engine.side), engine);
    let mut value_sums = Sums::new(1usize, comptime!(width / engine.side), engine);
    let mut query = Totals::zeroed();
    if !owns_keys {
        query = totals[seat.total(sizes, (seat.first + seat.row).min(sizes.owners - 1), sizes.owners)];
    }
    for first in range_stepped(0usize, sizes.others, streamed) {
        sync_cube();
        seat.load(&mut some, others, sizes, first, sizes.others, streamed);
        seat.load(&mut with_some, with_others, sizes, first, sizes.others, streamed);
        sync_cube();
        seat.multiply(&own, &some, &mut scores);
        seat.multiply(&with_own, &with_some, &mut of_weights);
        sync_cube();
        #[unroll]
        for turn in 0..comptime!(streamed / lanes) {
            let x = seat.lane + turn * lanes;
            if owns_keys {
                query = totals[seat.total(sizes, (first + x).min(sizes.others - 1), sizes.others)];
            }
            let (meets, index) = (seat.meets(sizes, first + x, owns_keys), seat.row * stride + x);
            let weight =
                ((scores[index] - query.extract(0usize)) * sizes.scale).exp() * query.extract(1usize);
            let of_score = weight * (of_weights[index] - query.extract(2usize));
            of_scores.put(seat.row, x, Vector::cast_from(select(meets, of_score, 0.0f32)));
            if owns_keys {
                weights.put(seat.row, x, Vector::cast_from(select(meets, weight, 0.0f32)));
            }
        }
        sync_cube();
        seat.mix(&mut sums, &of_scores, &some);
        if owns_keys {
            seat.mix(&mut value_sums, &weights, &with_some);
        }
    }
    seat.write(&sums, sizes.back_scale, &mut scores, of_owners, sizes);
    if owns_keys {
        seat.write(&value_sums, 1.0f32, &mut scores, of_values, sizes);
    }
}
