//! The least that a weight can move.

use burn::tensor::{DType, bf16, f16};

/// The distance between neighbouring values of this type around `value`.
pub(crate) fn spacing(value: f64, dtype: DType) -> f64 {
    const EXPONENT: u64 = 0x7ff << 52;
    let (epsilon, least_normal) = match dtype {
        DType::F64 => (f64::EPSILON, f64::MIN_POSITIVE),
        DType::F16 => (f16::EPSILON.to_f64_const(), f16::MIN_POSITIVE.to_f64_const()),
        DType::BF16 => (bf16::EPSILON.to_f64_const(), bf16::MIN_POSITIVE.to_f64_const()),
        _ => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
    };
    epsilon * f64::from_bits(value.abs().max(least_normal).to_bits() & EXPONENT)
}
