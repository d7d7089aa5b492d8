//! Functions of single elements, written without branches or calls so that they vectorise.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::stored::{Kept, Stored};
use super::{spread, vectorised, zeros};

/// The elements of one task.
const STRETCH: usize = 1 << 14;

/// Within two units of the last place. It is exactly 0 below -80, stops growing at 80, and keeps a NaN.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest whole number in the low bits, already biased as an exponent.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    let bounded = if x > 80.0 { 80.0 } else { x };
    let shifted = bounded.mul_add(LOG2_E, ROUND);
    let whole = shifted - ROUND;
    // ln 2 in two parts, the first of which multiplies exactly.
    let rest = whole.mul_add(2.121_944_4e-4, whole.mul_add(-355.0 / 512.0, bounded));
    let mut series = 1.0f32 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, coefficient);
    }
    if x < -80.0 { 0.0 } else { series * f32::from_bits(shifted.to_bits() << 23) }
}

/// The value and the slope.
#[inline(always)]
pub(super) fn silu(x: f32) -> (f32, f32) {
    let sigmoid = 1.0 / (1.0 + exp(-x));
    (x * sigmoid, sigmoid * x.mul_add(1.0 - sigmoid, 1.0))
}

/// The value and the slope of the exact GELU. Its erf is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
#[inline(always)]
fn gelu(x: f32) -> (f32, f32) {
    let (bell, t) = (exp(-0.5 * x * x), 1.0 / x.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0));
    let mut series = 1.061_405_4f32;
    for coefficient in [-1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = series.mul_add(t, coefficient);
    }
    let tail = 0.5 * series * t * bell;
    let share = if x < 0.0 { tail } else { 1.0 - tail };
    (x * share, (x * 0.398_942_3).mul_add(bell, share))
}

pub(crate) fn gelus(x: &[f32]) -> Vec<f32> {
    of_pairs(
        x,
        x,
        #[inline(always)]
        |x, _| gelu(x).0,
    )
}

pub(crate) fn gelus_gradient(x: &[f32], gradient: &[f32]) -> Vec<f32> {
    of_pairs(
        x,
        gradient,
        #[inline(always)]
        |x, gradient| gradient * gelu(x).1,
    )
}

fn of_pairs(a: &[f32], b: &[f32], function: impl Fn(f32, f32) -> f32 + Sync) -> Vec<f32> {
    let mut out = zeros(a.len());
    let tasks = a.chunks(STRETCH).zip(b.chunks(STRETCH)).zip(out.chunks_mut(STRETCH));
    spread(16 * a.len(), tasks, |(), ((a, b), out)| {
        vectorised(
            #[inline(always)]
            || {
                for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                    *out = function(a, b);
                }
            },
        );
    });
    out
}

/// Rows of `2 * width` to their first half times the GELU of their second.
pub(crate) fn geglu(x: Stored<'_>, width: usize) -> Kept {
    Kept::computed([x.len() / 2, STRETCH.next_multiple_of(width)], x.is_bf16(), |places, [wide, _], out| {
        vectorised(
            #[inline(always)]
            || {
                let x = x.get(2 * places.start..2 * places.end, wide);
                for (x, out) in x.chunks(2 * width).zip(out.chunks_mut(width)) {
                    for ((out, &value), &gate) in out.iter_mut().zip(x).zip(&x[width..]) {
                        *out = value * gelu(gate).0;
                    }
                }
            },
        );
    })
}

pub(crate) fn geglu_gradient(x: Stored<'_>, gradient: Stored<'_>, width: usize) -> Kept {
    Kept::computed(
        [x.len(), STRETCH.next_multiple_of(2 * width)],
        x.is_bf16(),
        |places, [wide, also_wide], out| {
            vectorised(
                #[inline(always)]
                || {
                    let gradient = gradient.get(places.start / 2..places.end / 2, also_wide);
                    for ((x, gradient), out) in x
                        .get(places, wide)
                        .chunks(2 * width)
                        .zip(gradient.chunks(width))
                        .zip(out.chunks_mut(2 * width))
                    {
                        let (of_values, of_gates) = out.split_at_mut(width);
                        for ((of_value, of_gate), ((&value, &gate), &gradient)) in
                            of_values.iter_mut().zip(of_gates).zip(x.iter().zip(&x[width..]).zip(gradient))
                        {
                            let (gated, slope) = gelu(gate);
                            (*of_value, *of_gate) = (gradient * gated, gradient * value * slope);
                        }
                    }
                },
            );
        },
    )
}

/// The numbers of one step of AdamW.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AdamStep {
    pub(crate) betas: [f32; 2],
    /// What each moment is divided by, to undo its start at zero.
    pub(crate) corrections: [f32; 2],
    pub(crate) epsilon: f32,
    pub(crate) rate: f32,
    /// What weight decay leaves of the weight.
    pub(crate) kept: f32,
}

impl AdamStep {
    /// That of the step with this number, from 1.
    pub(crate) fn new(betas: [f32; 2], epsilon: f32, weight_decay: f32, rate: f64, time: u64) -> Self {
        let corrections = betas.map(|beta| 1.0 - beta.powi(time as i32));
        let kept = (1.0 - rate * f64::from(weight_decay)) as f32;
        Self { betas, corrections, epsilon, rate: rate as f32, kept }
    }

    /// Updates the moments, and returns the new weight. It rounds where Burn's AdamW does.
    pub(crate) fn apply(
        self,
        weight: &[f32],
        gradient: &[f32],
        [first, second]: [&mut [f32]; 2],
    ) -> Vec<f32> {
        let mut out = zeros(weight.len());
        let moments = first.chunks_mut(STRETCH).zip(second.chunks_mut(STRETCH));
        let tasks =
            weight.chunks(STRETCH).zip(gradient.chunks(STRETCH)).zip(moments).zip(out.chunks_mut(STRETCH));
        spread(16 * weight.len(), tasks, |(), (((weight, gradient), (first, second)), out)| {
            vectorised(
                #[inline(always)]
                || {
                    let Self { betas, corrections, epsilon, rate, kept } = self;
                    for (((&weight, &gradient), (first, second)), out) in
                        weight.iter().zip(gradient).zip(first.iter_mut().zip(second)).zip(out)
                    {
                        *first = *first * betas[0] + gradient * (1.0 - betas[0]);
                        *second = *second * betas[1] + gradient * gradient * (1.0 - betas[1]);
                        *out = weight * kept
                            - *first / corrections[0] / ((*second / corrections[1]).sqrt() + epsilon) * rate;
                    }
                },
            );
        });
        out
    }
}

/// The sum of the squares of `a`, or of `a - b`, in f64, where nothing underflows.
pub(crate) fn squares(a: &[f32], b: &[f32], is_difference: bool) -> f64 {
    let mut parts = vec![0.0; a.len().div_ceil(STRETCH)];
    spread(2 * a.len(), a.chunks(STRETCH).zip(b.chunks(STRETCH)).zip(&mut parts), |(), ((a, b), part)| {
        *part = vectorised(
            #[inline(always)]
            || {
                let square =
                    |a: f32, b: f32| (f64::from(a) - if is_difference { f64::from(b) } else { 0.0 }).powi(2);
                let (mut lanes, (a, a_rest), (b, b_rest)) =
                    ([0.0; 16], a.as_chunks::<16>(), b.as_chunks::<16>());
                for (a, b) in a.iter().zip(b) {
                    for lane in 0..16 {
                        lanes[lane] += square(a[lane], b[lane]);
                    }
                }
                a_rest.iter().zip(b_rest).map(|(&a, &b)| square(a, b)).chain(lanes).sum()
            },
        );
    });
    parts.iter().fold(0.0, |sum, part| sum + part)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_close_everywhere_and_keeps_what_is_not_a_number() {
        for x in (-80_000..80_000).map(|step| step as f32 * 1e-3) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2.4e-7, "{x}");
        }
        assert_eq!([0.0, -81.0, f32::MIN, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0, 0.0]);
        assert!(exp(f32::NAN).is_nan() && gelu(f32::NAN).0.is_nan() && silu(f32::NAN).1.is_nan());
        assert_eq!([gelu(1e30), silu(1e30)], [(1e30, 1.0); 2]);
    }
}
