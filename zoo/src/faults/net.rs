//! The small network of the fault catalogue.

use burn::module::{Module, Param};
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{Device, Tensor};
use gradzoo_checkpointing::Block;

pub(super) const WIDTH: usize = 8;

#[derive(Module, Debug)]
pub(crate) struct Net {
    pub(super) stem: Linear,
    pub(super) body: Block<Linear>,
    pub(super) head: Linear,
    pub(super) gain: Param<Tensor<1>>,
}

impl Net {
    pub(super) fn new(device: &Device) -> Self {
        let linear = || LinearConfig::new(WIDTH, WIDTH).init(device);
        let gain = Param::from_tensor(Tensor::ones([WIDTH], device));
        Self { stem: linear(), body: Block::deterministic(linear()), head: linear(), gain }
    }

    /// `[B, WIDTH]` to the same.
    pub(super) fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.after_stem(self.stem.forward(x))
    }

    pub(super) fn after_stem(&self, x: Tensor<2>) -> Tensor<2> {
        self.after_body(self.body.call(x, |body, x| body.forward(x).tanh()))
    }

    pub(super) fn after_body(&self, x: Tensor<2>) -> Tensor<2> {
        self.head.forward(x) * self.gain.val().unsqueeze()
    }
}
