//! Linear, convolution and embedding layers. Each computes in the float type of its weight, whatever its input's.

use burn::module::{Module, Param};
use burn::tensor::ops::ConvOptions;
use burn::tensor::{Device, Int, Tensor, module};
use gradzoo_ops::cast;
use gradzoo_ops::nn::Locality;

use super::Init;

/// A linear layer whose weight is `[out, in]`. Burn's tools take a struct called `Linear` to be `[in, out]`.
#[derive(Module, Debug)]
pub(crate) struct Dense {
    weight: Param<Tensor<2>>,
    bias: Option<Param<Tensor<1>>>,
}

impl Dense {
    pub(crate) fn new(init: &mut Init, inputs: usize, outputs: usize) -> Self {
        Self { bias: Some(init.uniform([outputs], inputs)), ..Self::without_bias(init, inputs, outputs) }
    }

    pub(crate) fn without_bias(init: &mut Init, inputs: usize, outputs: usize) -> Self {
        Self { weight: init.uniform([outputs, inputs], inputs), bias: None }
    }

    pub(crate) fn with_zero_weight(self) -> Self {
        Self { weight: Init::zeros_like(self.weight), ..self }
    }

    pub(crate) fn zeroed(self) -> Self {
        Self { weight: Init::zeros_like(self.weight), bias: self.bias.map(Init::zeros_like) }
    }

    /// `[…, in]` to `[…, out]`.
    pub(crate) fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        gradzoo_lora::linear(
            cast(x, self.weight.base().dtype()),
            &self.weight,
            self.bias.as_ref().map(Param::val),
        )
    }
}

/// A square convolution with a bias, padded so that stride 1 keeps the size.
#[derive(Module, Debug)]
pub(crate) struct Conv {
    weight: Param<Tensor<4>>,
    bias: Param<Tensor<1>>,
    stride: usize,
    padding: usize,
}

impl Conv {
    pub(crate) fn new(init: &mut Init, inputs: usize, outputs: usize, kernel: usize) -> Self {
        let fan_in = inputs * kernel * kernel;
        let weight = init.uniform([outputs, inputs, kernel, kernel], fan_in);
        Self { weight, bias: init.uniform([outputs], fan_in), stride: 1, padding: kernel / 2 }
    }

    pub(crate) fn with_stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    pub(crate) fn unpadded(self) -> Self {
        Self { padding: 0, ..self }
    }

    pub(crate) fn zeroed(self) -> Self {
        Self { weight: Init::zeros_like(self.weight), bias: Init::zeros_like(self.bias), ..self }
    }

    /// `[B, in, H, W]` to `[B, out, H / stride, W / stride]`, rounded up.
    pub(crate) fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        self.convolve(x, Locality::Exact)
    }

    /// The same, and faster, where a group norm before or after it mixes all pixels.
    pub(crate) fn forward_beside_norm(&self, x: Tensor<4>) -> Tensor<4> {
        self.convolve(x, Locality::Loose)
    }

    fn convolve(&self, x: Tensor<4>, locality: Locality) -> Tensor<4> {
        let options = ConvOptions::new([self.stride; 2], [self.padding; 2], [1; 2], 1);
        let x = cast(x, self.weight.base().dtype());
        gradzoo_lora::conv2d_with(x, &self.weight, Some(self.bias.val()), options, locality)
    }
}

#[derive(Module, Debug)]
pub(crate) struct Embedding {
    weight: Param<Tensor<2>>,
}

impl Embedding {
    pub(crate) fn new(init: &mut Init, rows: usize, width: usize) -> Self {
        Self { weight: init.normal([rows, width], 0.02) }
    }

    pub(crate) fn of(table: Tensor<2>) -> Self {
        Self { weight: Param::from_tensor(table) }
    }

    pub(crate) fn table(&self) -> Tensor<2> {
        self.weight.val()
    }

    pub(crate) fn device(&self) -> Device {
        self.weight.lazy_device()
    }

    /// `[B, L]` to `[B, L, D]`.
    pub(crate) fn forward(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        module::embedding(self.weight.val(), ids)
    }

    /// The first `count` rows, as `[1, count, D]`.
    pub(crate) fn first_rows(&self, count: usize) -> Tensor<3> {
        self.weight.val().narrow(0, 0, count).unsqueeze()
    }
}
