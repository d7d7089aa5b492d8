//! Winograd's transforms along one axis. Those of a square are these along both.

/// It gets `M` pixels from a patch of `N = M + 2` and a kernel of three taps, with `N` products.
pub(crate) trait Method<const M: usize, const N: usize> {
    fn patch_terms(patch: [f32; N]) -> [f32; N];

    fn kernel_terms(taps: [f32; 3]) -> [f32; N];

    /// From the products of the patch's terms and the kernel's.
    fn pixels(products: [f32; N]) -> [f32; M];
}

/// F(2, 3). It only adds and halves, so it is as exact as the direct product, and a pixel depends on its own patch alone.
pub(crate) struct TwoPixels;

impl Method<2, 4> for TwoPixels {
    #[inline(always)]
    fn patch_terms([a, b, c, d]: [f32; 4]) -> [f32; 4] {
        [a - c, b + c, c - b, b - d]
    }

    #[inline(always)]
    fn kernel_terms([a, b, c]: [f32; 3]) -> [f32; 4] {
        [a, a + c + b, a + c - b, c]
    }

    #[inline(always)]
    fn pixels([a, b, c, d]: [f32; 4]) -> [f32; 2] {
        [(b + c).mul_add(0.5, a), (b - c).mul_add(0.5, -d)]
    }
}

/// F(4, 3). The terms are the values of polynomials at 0, ±[`NEAR`], ±[`FAR`] and infinity.
///
/// What lies outside a pixel's own patch cancels only up to rounding.
pub(crate) struct FourPixels;

/// These are exact in f32, and so are their products. They lose fewer bits than the usual 1 and 2.
const NEAR: f32 = 0.625;
const FAR: f32 = 1.5;
const NEAR_SQUARED: f32 = NEAR * NEAR;
const FAR_SQUARED: f32 = FAR * FAR;

impl Method<4, 6> for FourPixels {
    #[inline(always)]
    fn patch_terms(patch: [f32; 6]) -> [f32; 6] {
        let [near_even, near_odd] = even_and_odd(patch, FAR_SQUARED);
        let [far_even, far_odd] = even_and_odd(patch, NEAR_SQUARED);
        [
            outer_term([patch[0], patch[2], patch[4]]),
            near_odd.mul_add(NEAR, near_even),
            near_odd.mul_add(-NEAR, near_even),
            far_odd.mul_add(FAR, far_even),
            far_odd.mul_add(-FAR, far_even),
            outer_term([patch[1], patch[3], patch[5]]),
        ]
    }

    #[inline(always)]
    fn kernel_terms([a, b, c]: [f32; 3]) -> [f32; 6] {
        let (near, far) = (c.mul_add(NEAR_SQUARED, a), c.mul_add(FAR_SQUARED, a));
        [a, b.mul_add(NEAR, near), b.mul_add(-NEAR, near), b.mul_add(FAR, far), b.mul_add(-FAR, far), c]
    }

    /// Lagrange's denominators are applied here, since there are far fewer sums than kernels.
    #[inline(always)]
    fn pixels(products: [f32; 6]) -> [f32; 4] {
        const OF_ZERO: f32 = 1.0 / (NEAR_SQUARED * FAR_SQUARED);
        const OF_NEAR: f32 = 0.5 / (NEAR_SQUARED * (NEAR_SQUARED - FAR_SQUARED));
        const OF_FAR: f32 = 0.5 / (FAR_SQUARED * (FAR_SQUARED - NEAR_SQUARED));
        let [at_zero, near, minus_near, far, minus_far, at_infinity] = products;
        let (near_even, near_odd) = ((near + minus_near) * OF_NEAR, (near - minus_near) * OF_NEAR);
        let (far_even, far_odd) = ((far + minus_far) * OF_FAR, (far - minus_far) * OF_FAR);
        [
            at_zero.mul_add(OF_ZERO, near_even + far_even),
            near_odd.mul_add(NEAR, far_odd * FAR),
            near_even.mul_add(NEAR_SQUARED, far_even * FAR_SQUARED),
            near_odd.mul_add(NEAR * NEAR_SQUARED, far_odd.mul_add(FAR * FAR_SQUARED, at_infinity)),
        ]
    }
}

/// The two halves of the terms at a pair of points, given the square of the `other` pair.
#[inline(always)]
fn even_and_odd(patch: [f32; 6], other: f32) -> [f32; 2] {
    [patch[2].mul_add(-other, patch[4]), patch[1].mul_add(-other, patch[3])]
}

/// The term at zero from the patch's even places, or that at infinity from its odd ones.
#[inline(always)]
fn outer_term([first, middle, last]: [f32; 3]) -> f32 {
    first.mul_add(NEAR_SQUARED * FAR_SQUARED, middle.mul_add(-(NEAR_SQUARED + FAR_SQUARED), last))
}
