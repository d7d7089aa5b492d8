//! The least that a weight can move.

use burn::tensor::DType;
use gradzoo_verdicts::measure::Float;

pub(crate) fn float_of(dtype: DType) -> Float {
    match dtype {
        DType::F64 => Float::F64,
        DType::F16 => Float::F16,
        DType::BF16 => Float::Bf16,
        _ => Float::F32,
    }
}

/// The distance between neighbouring values of this type around `value`.
pub(crate) fn spacing(value: f64, dtype: DType) -> f64 {
    float_of(dtype).spacing(value)
}
