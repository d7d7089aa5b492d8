//! Layer arithmetic that applies an adapter as two thin products.

use burn::module::Param;
use burn::tensor::Tensor;
use burn::tensor::ops::ConvOptions;
use gradzoo_ops::nn;

use crate::adapter::Adapter;

/// A linear layer whose `weight` is `[out, in]`: `[…, in]` to `[…, out]`.
pub fn linear<const D: usize>(
    input: Tensor<D>,
    weight: &Param<Tensor<2>>,
    bias: Option<Tensor<1>>,
) -> Tensor<D> {
    match Adapter::on(weight) {
        None => nn::linear(input, weight.val(), bias, None),
        Some(adapter) => {
            nn::linear(input, weight.base(), bias, Some((adapter.down(), adapter.up(), adapter.scale.value)))
        }
    }
}

/// A convolution whose `weight` is `[out, in, height, width]`.
///
/// The down factor has the layer's kernel, stride and padding, and the up factor is 1×1. A grouped convolution
/// cannot be split like that, and takes the dense sum.
pub fn conv2d(
    input: Tensor<4>,
    weight: &Param<Tensor<4>>,
    bias: Option<Tensor<1>>,
    options: ConvOptions<2>,
) -> Tensor<4> {
    let Some(adapter) = Adapter::on(weight).filter(|_| options.groups == 1) else {
        return nn::conv2d(input, weight.val(), bias, options);
    };
    let thin = nn::conv2d(input.clone(), adapter.down(), None, options.clone());
    let pointwise = ConvOptions::new([1, 1], [0, 0], [1, 1], 1);
    nn::conv2d(input, weight.base(), bias, options) + nn::conv2d(thin, adapter.scaled_up(), None, pointwise)
}
