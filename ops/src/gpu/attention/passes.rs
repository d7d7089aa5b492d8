//! The kernels.

use cubecl::prelude::*;

use super::plan::{Plan, Sizes};
use super::seat::Seat;
use crate::gpu::sums::across;
use crate::gpu::tiles::{Panel, Sums};

/// Below every score.
const LOWEST: f32 = -3.0e38;

/// A query's totals are its highest score, one over its softmax's denominator, and the mean of its weights' gradient.
type Totals = Vector<f32, Const<4>>;

#[cube(launch)]
pub(super) fn forward<E: Float, N: Size>(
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
pub(super) fn add_means<E: Float, N: Size>(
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
pub(super) fn backward<E: Float, N: Size>(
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
