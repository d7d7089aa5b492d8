//! The CPU's kernels, on slices of f32. They know nothing of Burn.
//!
//! The instruction set is chosen at run time. Work is split so that the number of threads never changes a bit.

pub(crate) mod attention;
pub(crate) mod conv;
pub(crate) mod elements;
pub(crate) mod matrix;
pub(crate) mod norm;
pub(crate) mod product;
pub(crate) mod small_floats;
pub(crate) mod stored;
mod winograd;

use std::ops::Range;

use rayon::prelude::*;

/// Below about this many operations, waking another thread costs more than it saves.
const SMALL: usize = 1 << 21;

/// Runs `work` with the widest vectors that there are. It must be inlined, with all that it calls.
#[inline(always)]
fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// Runs `work` on each of the `tasks`, on all threads if their `cost` is worth it. Each thread has its own scratch.
fn spread<T: Send, S: Default>(cost: usize, tasks: impl Iterator<Item = T>, work: impl Fn(&mut S, T) + Sync) {
    if cost < SMALL {
        let mut scratch = S::default();
        tasks.for_each(|task| work(&mut scratch, task));
    } else {
        Vec::from_iter(tasks).into_par_iter().for_each_init(S::default, &work);
    }
}

/// Cuts `0..all` into ranges of at most this `length`.
fn stretches(all: usize, length: usize) -> impl Iterator<Item = Range<usize>> {
    (0..all).step_by(length).map(move |start| start..all.min(start + length))
}

/// The sums of `N` terms of the pairs in `a` and `b`. Lanes of f32 add short stretches, and f64 adds those.
#[inline(always)]
fn sums<const N: usize>(a: &[f32], b: &[f32], terms: impl Fn(f32, f32) -> [f32; N]) -> [f64; N] {
    const LANES: usize = 16;
    let mut totals = [0.0; N];
    for (a, b) in a.chunks(2048).zip(b.chunks(2048)) {
        let (mut lanes, (a, a_rest), (b, b_rest)) =
            ([[0.0f32; LANES]; N], a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
        for (a, b) in a.iter().zip(b) {
            for lane in 0..LANES {
                let terms = terms(a[lane], b[lane]);
                for index in 0..N {
                    lanes[index][lane] += terms[index];
                }
            }
        }
        let mut rest = [0.0f32; N];
        for (&a, &b) in a_rest.iter().zip(b_rest) {
            let terms = terms(a, b);
            for index in 0..N {
                rest[index] += terms[index];
            }
        }
        for index in 0..N {
            totals[index] += f64::from(lanes[index].iter().sum::<f32>() + rest[index]);
        }
    }
    totals
}
