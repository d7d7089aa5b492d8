//! The same operations, made of Burn's. Other backends and f64 run these, and the tests compare the kernels with them.

use std::f64::consts::FRAC_1_SQRT_2;

use burn::tensor::{Bool, DType, Tensor, activation, module};

use crate::{cast, devices, widened};

/// An adapter's down matrix `[rank, in]`, its up matrix `[out, rank]`, and its scale.
pub type LowRank = (Tensor<2>, Tensor<2>, f64);

/// See [`linear`](super::linear).
pub fn linear<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    adapter: Option<LowRank>,
) -> Tensor<D> {
    // With more dimensions Burn reshapes the transposed weight, which copies it and keeps the copy for the backward pass.
    let mut shape = x.dims();
    let rows = x.reshape([shape[..D - 1].iter().product(), shape[D - 1]]);
    let product = |rows: Tensor<2>, weight: Tensor<2>, bias| module::linear(rows, weight.transpose(), bias);
    let thin = adapter.map(|(down, up, scale)| product(product(rows.clone(), down, None), up * scale, None));
    let mut output = product(rows, weight, bias);
    if let Some(thin) = thin {
        output = output + thin;
    }
    shape[D - 1] = output.dims()[1];
    output.reshape(shape)
}

/// See [`attention`](super::attention).
pub fn attention(
    queries: Tensor<3>,
    keys: Tensor<3>,
    values: Tensor<3>,
    heads: usize,
    is_causal: bool,
) -> Tensor<3> {
    let [batch, length, width] = queries.dims();
    let split = |x: Tensor<3>| {
        let length = x.dims()[1];
        x.reshape([batch, length, heads, width / heads]).swap_dims(1, 2)
    };
    let scale = ((width / heads) as f64).sqrt().recip();
    let mut scores = split(widened(queries) * scale).matmul(split(widened(keys)).swap_dims(2, 3));
    if is_causal {
        let shape = scores.shape();
        let future = Tensor::<2, Bool>::tril_mask([length, shape[3]], 0, &scores.device());
        scores = scores.mask_fill(future.unsqueeze::<4>().expand(shape), f32::NEG_INFINITY);
    }
    let weights = cast(activation::softmax(scores, 3), values.dtype());
    weights.matmul(split(values)).swap_dims(1, 2).reshape([batch, length, width])
}

/// See [`group_norm`](super::group_norm).
pub fn group_norm(
    x: Tensor<4>,
    [weight, bias]: [Tensor<1>; 2],
    [frames, groups]: [usize; 2],
    epsilon: f64,
    silu: bool,
) -> Tensor<4> {
    let ([batch, channels, height, width], dtype) = (x.dims(), x.dtype());
    let grouped = widened(x).reshape([batch / frames, frames, groups, channels / groups * height * width]);
    let mean = |x: Tensor<4>| if frames == 1 { x.mean_dim(3) } else { x.mean_dim(3).mean_dim(1) };
    let centred = grouped.clone() - mean(grouped);
    let deviation = (mean(centred.clone().square()) + epsilon).sqrt();
    let per_channel = |values: Tensor<1>| widened(values).reshape([1, channels, 1, 1]);
    let normed = (centred / deviation).reshape([batch, channels, height, width]) * per_channel(weight)
        + per_channel(bias);
    cast(if silu { self::silu(normed) } else { normed }, dtype)
}

/// See [`layer_norm`](super::layer_norm).
pub fn layer_norm<const D: usize>(x: Tensor<D>, [weight, bias]: [Tensor<1>; 2], epsilon: f64) -> Tensor<D> {
    let dtype = x.dtype();
    cast(module::layer_norm(widened(x), widened(weight), Some(widened(bias)), epsilon), dtype)
}

/// See [`geglu`](super::geglu).
pub fn geglu<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    let half = x.dims()[D - 1] / 2;
    x.clone().narrow(D - 1, 0, half) * gelu(x.narrow(D - 1, half, half))
}

/// See [`gelu`](super::gelu). On a GPU, Burn's own has the gradient of the tanh approximation, which is off by up to 1e-3.
pub fn gelu<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    if devices::is_cpu(&x.device()) {
        return activation::gelu(x);
    }
    let (dtype, x) = (x.dtype(), widened(x));
    cast(x.clone() * ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5, dtype)
}

/// Burn's, which on a GPU takes f64 through f32. Finite differences would see that rounding, so this does not.
pub fn sigmoid<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    if would_be_narrowed(&x) { ((-x.clamp_min(-300.0)).exp() + 1.0).recip() } else { activation::sigmoid(x) }
}

/// `x` times its [`sigmoid`].
pub fn silu<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    if would_be_narrowed(&x) { x.clone() * sigmoid(x) } else { activation::silu(x) }
}

fn would_be_narrowed<const D: usize>(x: &Tensor<D>) -> bool {
    x.dtype() == DType::F64 && !devices::is_cpu(&x.device()) && devices::computes_in_f64(&x.device())
}
