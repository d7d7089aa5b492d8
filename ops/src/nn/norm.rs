//! Group and layer norm. Each takes its weight and its bias, and computes in f32 at least.

use burn::tensor::Tensor;

use super::plain;
use crate::cpu::norm::{self, GroupNorm};
use crate::host::{Host, Inputs};
use crate::step::any;

/// `[B * frames, C, H, W]` to the same, perhaps with a `silu` after it. A run of `frames` rows shares its statistics.
pub fn group_norm(
    x: Tensor<4>,
    affine: [Tensor<1>; 2],
    [frames, groups]: [usize; 2],
    epsilon: f64,
    silu: bool,
) -> Tensor<4> {
    let shape @ [batch, channels, height, width] = x.dims();
    let fits = batch.is_multiple_of(frames)
        && channels.is_multiple_of(groups)
        && affine.iter().all(|own| own.dims() == [channels]);
    let norm = GroupNorm { frames, channels, groups, pixels: height * width, epsilon, has_silu: silu };
    #[cfg(feature = "gpu")]
    if fits && let Some(out) = crate::gpu::norm::group_norm(&x, &affine, norm) {
        return out;
    }
    let Some((inputs, [Some(x), Some(weight), Some(bias)])) =
        Inputs::of([any(&x), any(&affine[0]), any(&affine[1])]).filter(|_| fits)
    else {
        return plain::group_norm(x, affine, [frames, groups], epsilon, silu);
    };
    let (out, moments) = norm.forward(&x.floats(), &weight.floats(), &bias.floats());
    inputs.attach(Host::new(out, shape, x.dtype()), move |gradient| {
        norm.backward([&x.floats(), &weight.floats(), &bias.floats()], &moments, gradient).map(Some)
    })
}

/// `[…, D]` to the same.
pub fn layer_norm<const D: usize>(x: Tensor<D>, affine: [Tensor<1>; 2], epsilon: f64) -> Tensor<D> {
    let shape = x.dims();
    let fits = affine.iter().all(|own| own.dims() == [shape[D - 1]]);
    #[cfg(feature = "gpu")]
    if fits && let Some(out) = crate::gpu::norm::layer_norm(&x, &affine, epsilon) {
        return out;
    }
    let Some((inputs, [Some(x), Some(weight), Some(bias)])) =
        Inputs::of([any(&x), any(&affine[0]), any(&affine[1])]).filter(|_| fits)
    else {
        return plain::layer_norm(x, affine, epsilon);
    };
    let out =
        Host::new(norm::layer_norm(&x.floats(), &weight.floats(), &bias.floats(), epsilon), shape, x.dtype());
    inputs.attach(out, move |gradient| {
        norm::layer_norm_backward(&x.floats(), &weight.floats(), gradient, epsilon).map(Some)
    })
}
