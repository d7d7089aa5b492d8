//! Products of bf16 factors by x86's `vdpbf16ps`, which adds two products to each lane of f32.
//!
//! Two values that follow each other along the depth are a *pair*, and take the place of one f32, the first in its
//! lower half. So matrices, panels and the innermost loop are those of a product in f32 of half the depth.

use std::ops::Range;
use std::sync::LazyLock;

use pulp::{Simd, WithSimd};

use super::matrix::{Matrix, PANEL, Panels, Product, Tile};
use super::vectorised;

/// The environment variable that overrides the choice of arithmetic for bf16.
pub(crate) const VARIABLE: &str = "GRADZOO_BF16";

/// How a product multiplies. Both add up in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    F32,
    /// It rounds both factors to bf16.
    Pairs,
}

impl Arithmetic {
    /// That of tensors in bf16, or else what [`VARIABLE`] holds in the place of one.
    pub(crate) fn for_bf16() -> &'static Result<Self, String> {
        static CHOICE: LazyLock<Result<Arithmetic, String>> =
            LazyLock::new(|| match &*std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy() {
                "" if instruction::is_faster_than_f32() => Ok(Arithmetic::Pairs),
                "" | "widened" => Ok(Arithmetic::F32),
                "pairs" => Ok(Arithmetic::Pairs),
                other => Err(other.to_owned()),
            });
        &CHOICE
    }

    /// Where a stretch of the `depth`, which begins at an even place, is in a factor that is ready.
    pub(super) fn levels(self, depth: Range<usize>) -> Range<usize> {
        if self == Self::Pairs { depth.start / 2..depth.end.div_ceil(2) } else { depth }
    }

    /// Makes a left factor ready to be multiplied.
    pub(super) fn left<'a>(self, left: Matrix<'a>, memory: &'a mut Panels) -> Matrix<'a> {
        if self == Self::Pairs { of_left(left, memory) } else { left }
    }

    /// Makes a right factor of this `depth` ready, and leaves it as it is.
    pub(super) fn right<'a>(self, panels: &'a Panels, depth: usize, memory: &'a mut Panels) -> &'a [f32] {
        if self == Self::F32 {
            return panels.get();
        }
        of_panels(panels.get(), depth, memory);
        memory.get()
    }

    /// Makes it ready in its own place.
    pub(super) fn prepare(self, panels: &mut Panels, depth: usize, spare: &mut Panels) {
        if self == Self::Pairs {
            of_panels(panels.get(), depth, spare);
            std::mem::swap(panels, spare);
        }
    }

    /// Like [`Tile::multiply`], for factors that are ready.
    pub(super) fn multiply(self, out: Tile<'_>, left: Matrix<'_>, panels: &[f32], adds: bool) {
        if self == Self::F32 {
            out.multiply(left, panels, adds);
        } else if let Err(product) = instruction::run(Product::new(out, left, panels, adds)) {
            pulp::Arch::new().dispatch(Twin(product));
        }
    }
}

/// The same sums on any processor. Only the instruction takes subnormal numbers for zero.
struct Twin<'a>(Product<'a, false>);

impl WithSimd for Twin<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        self.0.run(
            simd,
            #[inline(always)]
            |left, right, sums| {
                let (left, right) = (halves(simd, left), halves(simd, right));
                simd.mul_add_e_f32s(left[0], right[0], simd.mul_add_e_f32s(left[1], right[1], sums))
            },
        );
    }
}

/// The first and the second value of each pair.
#[inline(always)]
fn halves<S: Simd>(simd: S, pairs: S::f32s) -> [S::f32s; 2] {
    let bits = simd.transmute_u32s_f32s(pairs);
    let first = simd.wrapping_dyn_shl_u32s(bits, simd.splat_u32s(16));
    let second = simd.and_u32s(bits, simd.splat_u32s(0xffff_0000));
    [simd.transmute_f32s_u32s(first), simd.transmute_f32s_u32s(second)]
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code, reason = "pulp does not have this instruction")]
mod instruction {
    use std::arch::x86_64::{__cpuid, __m512, __m512bh, _mm512_dpbf16_ps};
    use std::mem::transmute;

    use pulp::f32x16;
    use pulp::x86::V4;

    use super::Product;

    /// AMD's processors start it as often as a product of f32, which does half the work. Intel's start it a quarter as often.
    pub(super) fn is_faster_than_f32() -> bool {
        is_x86_feature_detected!("avx512bf16") && __cpuid(0).ebx.to_le_bytes() == *b"Auth"
    }

    /// It gives the `product` back if the processor lacks the instruction.
    pub(super) fn run(product: Product<'_, false>) -> Result<(), Product<'_, false>> {
        let Some(simd) = V4::try_new().filter(|_| is_x86_feature_detected!("avx512bf16")) else {
            return Err(product);
        };
        // SAFETY: the processor has all of those features.
        unsafe { run_with_features(product, simd) };
        Ok(())
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16")]
    fn run_with_features(product: Product<'_, false>, simd: V4) {
        product.run(simd, add_pairs);
    }

    #[inline(always)]
    fn add_pairs(left: f32x16, right: f32x16, sums: f32x16) -> f32x16 {
        // SAFETY: only `run_with_features` calls it, and any 64 bytes are a value of each of these types.
        unsafe {
            let (left, right) = (transmute::<f32x16, __m512bh>(left), transmute::<f32x16, __m512bh>(right));
            transmute::<__m512, f32x16>(_mm512_dpbf16_ps(transmute::<f32x16, __m512>(sums), left, right))
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod instruction {
    use super::Product;

    pub(super) fn is_faster_than_f32() -> bool {
        false
    }

    pub(super) fn run(product: Product<'_, false>) -> Result<(), Product<'_, false>> {
        Err(product)
    }
}

/// Of the upper halves of both.
#[inline(always)]
fn pair(first: u32, second: u32) -> f32 {
    f32::from_bits(first >> 16 | second & 0xffff_0000)
}

/// Its upper half is the nearest bf16. Every factor stems from bf16, so a NaN has no lower half, and stays one.
#[inline(always)]
fn rounded(value: f32) -> u32 {
    value.to_bits().wrapping_add(0x8000)
}

/// Pairs each value of the row `first` with the one below it, or without a `second` row with zero.
///
/// A value is the upper half of its `bits`.
#[inline(always)]
pub(super) fn pair_rows<T: Copy>(
    first: &[T],
    second: Option<&[T]>,
    bits: impl Fn(T) -> u32,
    out: &mut [f32],
) {
    if let Some(second) = second {
        for ((out, &first), &second) in out.iter_mut().zip(first).zip(second) {
            *out = pair(bits(first), bits(second));
        }
    } else {
        for (out, &first) in out.iter_mut().zip(first) {
            *out = pair(bits(first), 0);
        }
    }
}

/// A left factor in pairs, which are kept in `memory`.
fn of_left<'a>(left: Matrix<'_>, memory: &'a mut Panels) -> Matrix<'a> {
    let [rows, depth] = left.shape;
    let levels = depth.div_ceil(2);
    let memory = memory.flat(rows * levels);
    if left.has_whole_rows() {
        vectorised(
            #[inline(always)]
            || {
                for (row, out) in memory.chunks_mut(levels).enumerate() {
                    let (neighbours, last) = left.row(row).as_chunks();
                    for (out, &[first, second]) in out.iter_mut().zip(neighbours) {
                        *out = pair(rounded(first), rounded(second));
                    }
                    pair_rows(last, None, rounded, &mut out[neighbours.len()..]);
                }
            },
        );
        Matrix::new(memory, levels)
    } else {
        pair_all_rows(left.transposed(), memory);
        Matrix::new(memory, rows).transposed()
    }
}

/// Lays `panels` of this `depth` out in pairs.
fn of_panels(panels: &[f32], depth: usize, out: &mut Panels) {
    let levels = depth.div_ceil(2);
    let out = out.resized(levels, panels.len() / depth).chunks_mut(levels * PANEL);
    for (panel, out) in panels.chunks(depth * PANEL).zip(out) {
        pair_all_rows(Matrix::new(panel, PANEL), out);
    }
}

fn pair_all_rows(matrix: Matrix<'_>, out: &mut [f32]) {
    let [rows, columns] = matrix.shape;
    vectorised(
        #[inline(always)]
        || {
            for (first, out) in (0..rows).step_by(2).zip(out.chunks_mut(columns)) {
                let second = (first + 1 < rows).then(|| matrix.row(first + 1));
                pair_rows(matrix.row(first), second, rounded, out);
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::Config;

    use super::*;
    use crate::cpu::stored::widen;

    /// Values of bf16 between 2^-8 and 2^8, of either sign.
    fn values(count: usize) -> impl Strategy<Value = Vec<f32>> {
        let value = (0x3b80..0x4380u16, any::<bool>()).prop_map(|(size, sign)| size | u16::from(sign) << 15);
        prop::collection::vec(value, count).prop_map(|bits| widen(&bits))
    }

    proptest! {
        #![proptest_config(Config { cases: 64, failure_persistence: None, ..Config::default() })]

        /// Where the processor has the instruction, this tests both it and its twin.
        #[test]
        fn a_product_has_the_bits_that_the_instruction_is_specified_to_give(
            (rows, depth, columns) in (1..15usize, 1..40usize, 1..140usize),
            (left, right, start) in (values(15 * 40), values(40 * 140), values(15 * 140)),
            is_turned: bool,
        ) {
            let left = &left[..rows * depth];
            let at = |row: usize, level: usize| left[if is_turned { level * rows + row } else { row * depth + level }];
            let expected = Vec::from_iter((0..rows * columns).map(|index| {
                let levels = (0..depth).step_by(2).flat_map(|first| [first + 1, first]).filter(|&level| level < depth);
                let terms = levels.map(|level| at(index / columns, level) * right[level * columns + index % columns]);
                start[index] + terms.fold(0.0, |sum, term| sum + term)
            }));

            let left = if is_turned { Matrix::new(left, rows).transposed() } else { Matrix::new(left, depth) };
            let [mut wide, mut memory, mut panels] = [(); 3].map(|()| Panels::default());
            Matrix::new(&right[..depth * columns], columns).pack(&mut wide);
            of_panels(wide.get(), depth, &mut panels);
            let left = of_left(left, &mut memory);
            let [mut found, mut of_twin] = [(); 2].map(|()| start[..rows * columns].to_vec());
            Arithmetic::Pairs.multiply(Tile::new(&mut found, columns), left, panels.get(), true);
            pulp::Arch::new().dispatch(Twin(Product::new(Tile::new(&mut of_twin, columns), left, panels.get(), true)));
            prop_assert_eq!(&found, &expected);
            prop_assert_eq!(&of_twin, &expected);
        }
    }
}
