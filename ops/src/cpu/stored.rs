//! Values in f32 or bf16, and the conversions between the two.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::matrix::{Panels, prefetch_all};
use super::{spread, vectorised, written};

/// The elements of one task.
const STRETCH: usize = 1 << 15;

/// Values in row-major order, in the type that they are kept in.
#[derive(Clone, Copy)]
pub(crate) enum Stored<'a> {
    F32(&'a [f32]),
    /// Each is the upper half of an f32.
    Bf16(&'a [u16]),
}

impl<'a> Stored<'a> {
    pub(super) fn len(self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::Bf16(values) => values.len(),
        }
    }

    pub(crate) fn is_bf16(self) -> bool {
        matches!(self, Self::Bf16(_))
    }

    /// Some of them as f32, in the `scratch` if they have to be widened.
    #[inline(always)]
    pub(super) fn get<'s>(self, range: Range<usize>, scratch: &'s mut Panels) -> &'s [f32]
    where
        'a: 's,
    {
        match self {
            Self::F32(values) => &values[range],
            Self::Bf16(values) => {
                let wide = scratch.flat(range.len());
                widen_into(&values[range], wide);
                wide
            }
        }
    }

    /// Asks for some of them to be brought into the second-level cache, if it has those.
    #[inline(always)]
    pub(super) fn prefetch(self, range: Range<usize>) {
        match self {
            Self::F32(values) => prefetch_all(values.get(range).unwrap_or(&[])),
            Self::Bf16(values) => prefetch_all(values.get(range).unwrap_or(&[])),
        }
    }
}

/// A kernel's result.
pub(crate) enum Kept {
    F32(Vec<f32>),
    Bf16(Vec<u16>),
}

impl From<Vec<f32>> for Kept {
    fn from(values: Vec<f32>) -> Self {
        Self::F32(values)
    }
}

impl Kept {
    /// So many values, of which `work` computes a stretch of this `length` at a time. It gets their places, and
    /// scratch for two inputs.
    pub(super) fn computed(
        [count, length]: [usize; 2],
        is_bf16: bool,
        work: impl Fn(Range<usize>, &mut [Panels; 2], &mut [f32]) + Sync,
    ) -> Self {
        if is_bf16 {
            Self::Bf16(computed([count, length], &work, narrowed))
        } else {
            Self::F32(computed([count, length], &work, |value| value))
        }
    }
}

/// Takes some rows, scratch memory, and the place for those rows' results.
type Work<'a> = dyn Fn(Range<usize>, &mut [Panels; 2], &mut [f32]) + Sync + 'a;

#[allow(unsafe_code, reason = "the result is not cleared before it is written")]
fn computed<T: Send>(
    [count, length]: [usize; 2],
    work: &Work<'_>,
    convert: impl Fn(f32) -> T + Sync,
) -> Vec<T> {
    let write = |all: &mut [MaybeUninit<T>]| {
        spread(
            16 * count,
            all.chunks_mut(length).enumerate(),
            |(own, scratch): &mut (Panels, _), (index, out)| {
                let values = own.flat(out.len());
                work(index * length..index * length + out.len(), scratch, values);
                convert_into(values, out, &convert);
            },
        );
    };
    // SAFETY: each stretch gets as many values as it has room for.
    unsafe { written(count, write) }
}

#[inline(always)]
fn widened(value: u16) -> f32 {
    f32::from_bits(u32::from(value) << 16)
}

/// To the nearest, and from a tie to the even one. A NaN stays one.
#[inline(always)]
pub(super) fn narrowed(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = if value.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) };
    (rounded >> 16) as u16
}

#[inline(always)]
pub(super) fn widen_into(values: &[u16], wide: &mut [f32]) {
    for (wide, &value) in wide.iter_mut().zip(values) {
        *wide = widened(value);
    }
}

pub(crate) fn widen(values: &[u16]) -> Vec<f32> {
    converted(values, widened)
}

pub(crate) fn narrow(values: &[f32]) -> Vec<u16> {
    converted(values, narrowed)
}

#[allow(unsafe_code, reason = "the result is not cleared before it is written")]
fn converted<A: Copy + Sync, B: Send>(values: &[A], convert: impl Fn(A) -> B + Sync) -> Vec<B> {
    let write = |all: &mut [MaybeUninit<B>]| {
        let tasks = values.chunks(STRETCH).zip(all.chunks_mut(STRETCH));
        spread(8 * values.len(), tasks, |(), (values, out)| convert_into(values, out, &convert));
    };
    // SAFETY: the tasks write one element for each of the values.
    unsafe { written(values.len(), write) }
}

fn convert_into<A: Copy, B>(values: &[A], out: &mut [MaybeUninit<B>], convert: impl Fn(A) -> B) {
    vectorised(
        #[inline(always)]
        || {
            for (out, &value) in out.iter_mut().zip(values) {
                out.write(convert(value));
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use burn::tensor::bf16;

    use super::*;

    #[test]
    fn both_conversions_have_the_bits_of_burns() {
        let near = |upper: u32| {
            [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|lower| f32::from_bits(upper << 16 | lower))
        };
        let values = Vec::from_iter((0..=0xffff).flat_map(near));
        let rounded = narrow(&values);
        assert!(rounded.iter().zip(&values).all(|(&own, &value)| own == bf16::from_f32(value).to_bits()));
        let is_same = |(wide, &own): (&f32, &u16)| wide.to_bits() == bf16::from_bits(own).to_f32().to_bits();
        assert!(widen(&rounded).iter().zip(&rounded).all(is_same));
    }
}
