//! The spacing of float types, and sums over slices that the compiler can vectorise.

use gradzoo_common::files::Element;

/// Independent accumulators. One alone would have to add in order.
const LANES: usize = 32;
/// So many elements refute most false guesses about a tensor.
pub(crate) const PROBE: usize = 256;

/// A float type. Values are read as `f32`, so f64 counts as that.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Format {
    pub(crate) epsilon: f32,
    pub(crate) least_normal: f32,
}

impl Format {
    pub(crate) const F16: Self = Self { epsilon: 1.0 / 1024.0, least_normal: 1.0 / 16384.0 };
    pub(crate) const BF16: Self = Self { epsilon: 1.0 / 128.0, least_normal: f32::MIN_POSITIVE };
    pub(crate) const F32: Self = Self { epsilon: f32::EPSILON, least_normal: f32::MIN_POSITIVE };

    pub(crate) fn of(element: Element) -> Self {
        match element {
            Element::F16 => Self::F16,
            Element::BF16 => Self::BF16,
            Element::F8E4M3 => Self { epsilon: 0.125, least_normal: 1.0 / 64.0 },
            Element::F8E4M3Fnuz => Self { epsilon: 0.125, least_normal: 1.0 / 128.0 },
            Element::F8E5M2 => Self { epsilon: 0.25, least_normal: 1.0 / 16384.0 },
            Element::F8E5M2Fnuz => Self { epsilon: 0.25, least_normal: 1.0 / 32768.0 },
            _ => Self::F32,
        }
    }

    /// The distance between neighbouring values around `value`.
    pub(crate) fn spacing(self, value: f32) -> f32 {
        self.epsilon * self.power_of_two(value)
    }

    /// To the nearest value, ties to even. Adding a large number pushes the unwanted bits out of an `f32`.
    pub(crate) fn round(self, value: f32) -> f32 {
        let factor = if self == Self::F32 { 0.0 } else { self.epsilon / f32::EPSILON };
        let large = factor * self.power_of_two(value);
        (value.abs() + large - large).copysign(value)
    }

    fn power_of_two(self, value: f32) -> f32 {
        const EXPONENT: u32 = 0xff << 23;
        f32::from_bits(larger(value.abs(), self.least_normal).to_bits() & EXPONENT)
    }
}

/// Unlike `f32::max`, this is one instruction. It ignores a NaN in `other`.
pub(crate) fn larger(own: f32, other: f32) -> f32 {
    if other > own { other } else { own }
}

/// The sum of `term` over two slices of one length.
pub(crate) fn sum(left: &[f32], right: &[f32], term: impl Fn(f32, f32) -> f32) -> f64 {
    fold(left, right, 0.0, |sum, left, right| sum + term(left, right)).into_iter().map(f64::from).sum()
}

/// At how many places in two slices of one length `holds` is true.
pub(crate) fn count(left: &[f32], right: &[f32], holds: impl Fn(f32, f32) -> bool) -> usize {
    sum(left, right, |left, right| if holds(left, right) { 1.0 } else { 0.0 }) as usize
}

/// Whether `holds` is true at all places in two slices of one length. It is quick if that fails near the start.
pub(crate) fn everywhere(left: &[f32], right: &[f32], holds: impl Fn(f32, f32) -> bool + Copy) -> bool {
    let probe = left.len().min(PROBE);
    let parts = [(&left[..probe], &right[..probe]), (&left[probe..], &right[probe..])];
    parts.into_iter().all(|(left, right)| count(left, right, move |left, right| !holds(left, right)) == 0)
}

/// The greatest `term` over two slices of one length.
pub(crate) fn greatest(left: &[f32], right: &[f32], term: impl Fn(f32, f32) -> f32) -> f64 {
    let lanes = fold(left, right, f32::NEG_INFINITY, |most, left, right| larger(most, term(left, right)));
    lanes.into_iter().fold(f32::NEG_INFINITY, larger).into()
}

/// The sum of the squares of `term`, also where they are too large or too small for `f32`.
pub(crate) fn squares(left: &[f32], right: &[f32], term: impl Fn(f32, f32) -> f32) -> f64 {
    let quick = sum(left, right, |left, right| term(left, right) * term(left, right));
    if quick.is_finite() && quick > 1e-25 {
        return quick;
    }
    left.iter().zip(right).map(|(&left, &right)| f64::from(term(left, right)).powi(2)).sum()
}

fn fold(left: &[f32], right: &[f32], start: f32, step: impl Fn(f32, f32, f32) -> f32) -> [f32; LANES] {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    // This is compiled for each width of vector, and runs with the widest that the processor has.
    let mut lanes = pulp::Arch::new().dispatch(
        #[inline(always)]
        || {
            let mut lanes = [start; LANES];
            for (left, right) in left.iter().zip(right) {
                for lane in 0..LANES {
                    lanes[lane] = step(lanes[lane], left[lane], right[lane]);
                }
            }
            lanes
        },
    );
    for (&left, &right) in left_rest.iter().zip(right_rest) {
        lanes[0] = step(lanes[0], left, right);
    }
    lanes
}
