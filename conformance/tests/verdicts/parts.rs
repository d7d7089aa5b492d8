//! A list of layers and spare parts, from which a test wires a model with a loss of its own.

use burn::module::Param;
use burn::nn::{BatchNorm, Embedding, Linear, LinearConfig};
use burn::prelude::*;
use gradzoo_conformance::{BatchRequest, Gate, Recipe};

pub(crate) const WIDTH: usize = 8;

#[derive(Module, Debug, Default)]
pub(crate) struct Parts {
    pub(crate) table: Option<Embedding>,
    pub(crate) layers: Vec<Linear>,
    pub(crate) norm: Option<BatchNorm>,
    pub(crate) router: Option<Linear>,
    pub(crate) stack: Option<Param<Tensor<3>>>,
    pub(crate) teacher: Option<Linear>,
}

impl Parts {
    /// With this many square layers.
    pub(crate) fn new(layers: usize, device: &Device) -> Self {
        Self {
            layers: (0..layers).map(|_| LinearConfig::new(WIDTH, WIDTH).init(device)).collect(),
            ..Self::default()
        }
    }

    pub(crate) fn layer(&self, index: usize, x: Tensor<2>) -> Tensor<2> {
        self.layers[index].forward(x)
    }
}

/// A gate that expects everything to train, on batches of this many `rows`.
pub(crate) fn gate<'a>(
    rows: usize,
    build: impl Fn(&Device) -> Parts + Sync + 'a,
    loss: impl Fn(&Parts, &Tensor<2>) -> Tensor<1> + Sync + 'a,
) -> Gate<'a, Parts, Tensor<2>> {
    let batch = move |data: &mut BatchRequest| data.normal([rows, WIDTH]);
    Gate::new("parts", build, batch, loss).recipe(Recipe::expecting(["*"]))
}

pub(crate) fn error(output: Tensor<2>, x: &Tensor<2>) -> Tensor<1> {
    (output - x.clone().sin()).square().mean()
}
