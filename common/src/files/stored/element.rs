//! The types of a tensor's elements, and the values of the float ones.

use std::fmt;

use half::f16;
use half::slice::HalfFloatSliceExt;

/// The type of a stored tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "these are the usual names")]
pub enum Element {
    F64,
    F32,
    F16,
    BF16,
    /// PyTorch's `float8_e4m3fn`, which has no infinity.
    F8E4M3,
    F8E5M2,
    /// AMD's variant, with one zero and one NaN.
    F8E4M3Fnuz,
    /// AMD's variant, with one zero and one NaN.
    F8E5M2Fnuz,
    /// A power of two, as the scale of a block.
    F8E8M0,
    I64,
    I32,
    I16,
    I8,
    U64,
    U32,
    U16,
    U8,
    Bool,
}

impl Element {
    /// How many bytes an element takes.
    pub fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F8E4M3 | Self::F8E5M2 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz | Self::F8E8M0 => 1,
            Self::I8 | Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether it is a floating-point type, of any width.
    pub fn is_float(self) -> bool {
        let is_signed = matches!(self, Self::I64 | Self::I32 | Self::I16 | Self::I8);
        let is_unsigned = matches!(self, Self::U64 | Self::U32 | Self::U16 | Self::U8 | Self::Bool);
        !is_signed && !is_unsigned
    }

    /// Fills `values` from as many little-endian elements. It does nothing unless this is a float type.
    pub(super) fn widen(self, bytes: &[u8], values: &mut [f32]) {
        let mut by_table = |value: &dyn Fn(u8) -> f32| {
            let table: [f32; 256] = std::array::from_fn(|byte| value(byte as u8));
            decode(bytes, values, |[byte]| table[usize::from(byte)]);
        };
        match self {
            Self::F8E4M3 => by_table(&|byte| if byte & 0x7f == 0x7f { f32::NAN } else { small(byte, 3, 7) }),
            Self::F8E5M2 => by_table(&|byte| f16::from_le_bytes([0, byte]).to_f32()),
            Self::F8E4M3Fnuz => by_table(&|byte| if byte == 0x80 { f32::NAN } else { small(byte, 3, 8) }),
            Self::F8E5M2Fnuz => by_table(&|byte| if byte == 0x80 { f32::NAN } else { small(byte, 2, 16) }),
            Self::F8E8M0 => by_table(&|byte| {
                if byte == 0xff { f32::NAN } else { 2f64.powi(i32::from(byte) - 127) as f32 }
            }),
            Self::F64 => decode(bytes, values, |own| f64::from_le_bytes(own) as f32),
            Self::F32 => decode(bytes, values, f32::from_le_bytes),
            Self::BF16 => {
                decode(bytes, values, |own| f32::from_bits(u32::from(u16::from_le_bytes(own)) << 16))
            }
            Self::F16 => {
                // Only whole slices are converted by the processor's own instruction.
                let mut halves = [f16::ZERO; 1024];
                for (bytes, values) in bytes.chunks(2 * halves.len()).zip(values.chunks_mut(halves.len())) {
                    decode(bytes, &mut halves, f16::from_le_bytes);
                    halves[..values.len()].convert_to_f32_slice(values);
                }
            }
            _ => {}
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

fn decode<const SIZE: usize, T>(bytes: &[u8], values: &mut [T], value: impl Fn([u8; SIZE]) -> T) {
    for (place, &own) in values.iter_mut().zip(bytes.as_chunks().0) {
        *place = value(own);
    }
}

/// A finite 8-bit float with this many bits of fraction, and this bias on its exponent.
fn small(byte: u8, fraction_bits: i32, bias: i32) -> f32 {
    let exponent = i32::from((byte & 0x7f) >> fraction_bits);
    let mut significand = byte & ((1 << fraction_bits) - 1);
    if exponent > 0 {
        significand += 1 << fraction_bits;
    }
    let size = f32::from(significand) * 2f32.powi(exponent.max(1) - bias - fraction_bits);
    if byte & 0x80 == 0 { size } else { -size }
}
