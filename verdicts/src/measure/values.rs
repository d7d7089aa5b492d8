//! All that is asked of a tensor.

use crate::facts::Reach;

/// A weight or a gradient. A place counts its elements in row-major order.
pub trait Values {
    /// The type of its elements.
    fn float(&self) -> Float;

    /// A hash of its bits.
    fn fingerprint(&self) -> u128;

    /// Whether it is free of infinities and NaNs.
    fn is_finite(&self) -> bool;

    /// The elements at these places.
    fn pick(&self, places: &[usize]) -> Vec<f64>;

    /// The place and the value of the largest element in each of at most so many equal stretches.
    fn peaks(&self, stretches: usize) -> Vec<(usize, f64)>;

    /// The slices in which it is not zero.
    fn reach(&self) -> Reach;
}

/// A type that weights are kept in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    /// IEEE's 16 bits.
    F16,
    /// The upper half of an f32.
    Bf16,
    /// 32 bits.
    F32,
    /// 64 bits.
    F64,
}

impl Float {
    /// Whether it has 16 bits.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }

    /// The distance between neighbouring values of this type around `value`.
    pub fn spacing(self, value: f64) -> f64 {
        const EXPONENT: u64 = 0x7ff << 52;
        let (epsilon, least_normal) = match self {
            Self::F16 => (1.0 / 1024.0, 1.0 / 16384.0),
            Self::Bf16 => (1.0 / 128.0, f32::MIN_POSITIVE.into()),
            Self::F32 => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
            Self::F64 => (f64::EPSILON, f64::MIN_POSITIVE),
        };
        epsilon * f64::from_bits(value.abs().max(least_normal).to_bits() & EXPONENT)
    }
}
