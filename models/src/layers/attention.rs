//! Attention and the gated feed-forward, as diffusers and transformers name them.

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_ops::nn::{attention, geglu};

use super::{Dense, Init};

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
        self.to_out[0].forward(attention(self.to_q.forward(x), keys, values, self.heads, false))
    }
}

/// That of transformers' encoders, with a bias in each projection.
#[derive(Module, Debug)]
pub(crate) struct SelfAttention {
    k_proj: Dense,
    v_proj: Dense,
    q_proj: Dense,
    out_proj: Dense,
    heads: usize,
}

impl SelfAttention {
    pub(crate) fn new(init: &mut Init, width: usize, heads: usize) -> Self {
        let [k_proj, v_proj, q_proj, out_proj] = std::array::from_fn(|_| Dense::new(init, width, width));
        Self { k_proj, v_proj, q_proj, out_proj, heads }
    }

    /// `[B, L, D]` to the same.
    pub(crate) fn forward(&self, x: Tensor<3>, is_causal: bool) -> Tensor<3> {
        let [queries, keys, values] =
            [&self.q_proj, &self.k_proj, &self.v_proj].map(|layer| layer.forward(x.clone()));
        self.out_proj.forward(attention(queries, keys, values, self.heads, is_causal))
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
        self.net.2.forward(geglu(self.net.0.proj.forward(x)))
    }
}
