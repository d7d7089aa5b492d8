//! The float types that models are stored and run in.

use std::fmt;
use std::str::FromStr;

use burn::tensor::{DType, Tensor, TensorData};

/// A float type. It parses from and displays as `f32`, `f16` or `bf16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// 32 bits.
    F32,
    /// 16 bits, with five of exponent.
    F16,
    /// 16 bits, with eight of exponent.
    Bf16,
}

impl Precision {
    /// Burn's name for it.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
        }
    }

    /// Floats in this type, with the bits that they would get by way of f32.
    pub fn round(self, data: TensorData) -> TensorData {
        if data.dtype() == self.dtype() {
            data
        } else {
            data.convert_dtype(DType::F32).convert_dtype(self.dtype())
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.dtype().name())
    }
}

impl FromStr for Precision {
    type Err = &'static str;

    /// It also takes the spellings of diffusers' scripts, `no` and `fp16`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "f32" | "fp32" | "no" => Ok(Self::F32),
            "f16" | "fp16" => Ok(Self::F16),
            "bf16" => Ok(Self::Bf16),
            _ => Err("expected f32, bf16 or f16"),
        }
    }
}

/// `tensor` in this float type. If it has it already, nothing is added to the graph.
pub fn cast<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
    if tensor.dtype() == dtype { tensor } else { tensor.cast(dtype) }
}

/// A tensor in half precision as f32, and any other as it is.
pub fn widened<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    if matches!(tensor.dtype(), DType::F16 | DType::BF16) { tensor.cast(DType::F32) } else { tensor }
}
