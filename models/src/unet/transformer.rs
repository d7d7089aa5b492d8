//! What all of a UNet's transformers share: pixels become tokens, pass some blocks, and turn back.

use burn::module::Module;
use burn::tensor::Tensor;

use crate::layers::{GroupNorm, Init, Projection};

/// A transformer's group norm does not follow `norm_eps`.
const GROUP_NORM_EPSILON: f64 = 1e-6;

#[derive(Module, Debug)]
pub(crate) struct Transformer<T> {
    norm: GroupNorm,
    proj_in: Projection,
    transformer_blocks: Vec<T>,
    proj_out: Projection,
}

/// The sizes of a transformer.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    /// Of the pixels that go in and come out.
    pub(crate) channels: usize,
    /// Of the tokens, before it is rounded down to a multiple of `heads`.
    pub(crate) width: usize,
    pub(crate) heads: usize,
    pub(crate) depth: usize,
    pub(crate) groups: usize,
    pub(crate) linear_projection: bool,
}

impl<T> Transformer<T> {
    /// `block` builds one block for tokens of the width that it is given.
    pub(crate) fn new(init: &mut Init, sizes: Sizes, block: impl Fn(&mut Init, usize) -> T) -> Self {
        let Sizes { channels, linear_projection, .. } = sizes;
        let width = sizes.width / sizes.heads * sizes.heads;
        Self {
            norm: GroupNorm::new(init, channels, sizes.groups, GROUP_NORM_EPSILON),
            proj_in: Projection::new(init, channels, width, linear_projection),
            transformer_blocks: (0..sizes.depth).map(|_| block(init, width)).collect(),
            proj_out: Projection::new(init, width, channels, linear_projection),
        }
    }

    /// Makes it start as the identity.
    pub(crate) fn with_zero_output(self) -> Self {
        Self { proj_out: self.proj_out.zeroed(), ..self }
    }

    /// `[B, C, H, W]` to the same. `run` takes the tokens `[B, H * W, D]` through one block.
    pub(crate) fn around(&self, x: Tensor<4>, mut run: impl FnMut(&T, Tensor<3>) -> Tensor<3>) -> Tensor<4> {
        let [.., height, width] = x.dims();
        let mut tokens = self.proj_in.to_tokens(self.norm.forward(x.clone(), 1));
        for block in &self.transformer_blocks {
            tokens = run(block, tokens);
        }
        x + self.proj_out.to_pixels(tokens, height, width)
    }
}
