//! The CPU's kernels, on slices of f32 or bf16. They know nothing of Burn.
//!
//! The instruction set is chosen at run time. Work is split so that the number of threads never changes a bit.

pub(crate) mod affine;
pub(crate) mod attention;
pub(crate) mod conv;
pub(crate) mod elements;
pub(crate) mod matrix;
pub(crate) mod norm;
pub(crate) mod pairs;
pub(crate) mod product;
pub(crate) mod small_floats;
pub(crate) mod stored;
pub(crate) mod stored_matrix;
mod winograd;

use std::mem::MaybeUninit;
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

/// As many values as `write` gets room for. Clearing that room first would take as long as many a kernel.
///
/// # Safety
/// `write` must write all of them.
#[allow(unsafe_code, reason = "the caller answers for the values")]
unsafe fn written<T>(count: usize, write: impl FnOnce(&mut [MaybeUninit<T>])) -> Vec<T> {
    let mut all = Vec::with_capacity(count);
    write(&mut all.spare_capacity_mut()[..count]);
    // SAFETY: as the caller has promised.
    unsafe { all.set_len(count) };
    all
}

/// Stretches of this `length`, each filled with the `value` of its number. All threads write them.
#[allow(unsafe_code, reason = "the values are written only once")]
fn filled(count: usize, length: usize, value: impl Fn(usize) -> f32 + Sync) -> Vec<f32> {
    let fill = |(): &mut (), (index, out): (usize, &mut [MaybeUninit<f32>])| {
        out.fill(MaybeUninit::new(value(index)))
    };
    // SAFETY: the stretches cover all of it.
    unsafe { written(count, |out| spread(8 * count, out.chunks_mut(length).enumerate(), fill)) }
}

fn zeros(count: usize) -> Vec<f32> {
    filled(count, 1 << 15, |_| 0.0)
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
