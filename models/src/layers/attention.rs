//! Attention and the gated feed-forward, as diffusers names them.

use burn::module::Module;
use burn::tensor::activation::softmax;
use burn::tensor::{Bool, Tensor};
use gradzoo_ops::{cast, gelu, widened};

use super::{Dense, Init};

/// Multi-head attention of queries `[B, N, D]` to keys and values `[B, M, D]`, giving `[B, N, D]`.
///
/// The scores and their softmax are in f32 at least: those of SD 2.1 overflow f16.
pub(crate) fn attend(
    queries: Tensor<3>,
    keys: Tensor<3>,
    values: Tensor<3>,
    heads: usize,
    causal: bool,
) -> Tensor<3> {
    let [batch, length, width] = queries.dims();
    let split = |x: Tensor<3>| {
        let length = x.dims()[1];
        x.reshape([batch, length, heads, width / heads]).swap_dims(1, 2)
    };
    let scale = ((width / heads) as f64).sqrt().recip();
    let mut scores = split(widened(queries) * scale).matmul(split(widened(keys)).swap_dims(2, 3));
    if causal {
        let future = Tensor::<2, Bool>::tril_mask([length, length], 0, &scores.device());
        let shape = scores.shape();
        scores = scores.mask_fill(future.unsqueeze::<4>().expand(shape), f32::NEG_INFINITY);
    }
    cast(softmax(scores, 3), values.dtype())
        .matmul(split(values))
        .swap_dims(1, 2)
        .reshape([batch, length, width])
}

#[derive(Module, Debug)]
pub(crate) struct Attention {
    to_q: Dense,
    to_k: Dense,
    to_v: Dense,
    to_out: [Dense; 1],
    heads: usize,
}

impl Attention {
    pub(crate) fn new(init: &mut Init, width: usize, context_width: usize, heads: usize) -> Self {
        Self {
            to_q: Dense::without_bias(init, width, width),
            to_k: Dense::without_bias(init, context_width, width),
            to_v: Dense::without_bias(init, context_width, width),
            to_out: [Dense::new(init, width, width)],
            heads,
        }
    }

    /// `[B, N, C]` attends to the context `[B, M, D]`, giving `[B, N, C]`.
    pub(crate) fn forward(&self, x: Tensor<3>, context: Tensor<3>) -> Tensor<3> {
        let (keys, values) = (self.to_k.forward(context.clone()), self.to_v.forward(context));
        self.to_out[0].forward(attend(self.to_q.forward(x), keys, values, self.heads, false))
    }
}

#[derive(Module, Debug)]
pub(crate) struct FeedForward {
    /// The empty place is that of a dropout, which keeps the last layer's name `net.2`.
    net: (Geglu, Option<Dense>, Dense),
}

#[derive(Module, Debug)]
struct Geglu {
    proj: Dense,
}

impl FeedForward {
    pub(crate) fn new(init: &mut Init, width: usize) -> Self {
        Self {
            net: (
                Geglu { proj: Dense::new(init, width, 8 * width) },
                None,
                Dense::new(init, 4 * width, width),
            ),
        }
    }

    /// `[B, N, C]` to the same.
    pub(crate) fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let wide = self.net.0.proj.forward(x);
        let half = wide.dims()[2] / 2;
        self.net.2.forward(wide.clone().narrow(2, 0, half) * gelu(wide.narrow(2, half, half)))
    }
}
