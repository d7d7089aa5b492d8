//! Layer arithmetic that applies an adapter as two thin products.

use burn::module::Param;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{Tensor, module};

use crate::adapter::Adapter;

/// A linear layer whose `weight` is `[out, in]`: `[…, in]` to `[…, out]`.
pub fn linear<const D: usize>(
    input: Tensor<D>,
    weight: &Param<Tensor<2>>,
    bias: Option<Tensor<1>>,
) -> Tensor<D> {
    // With more dimensions Burn reshapes the transposed weight, which copies it and keeps the copy for the backward pass.
    let mut shape = input.dims();
    let rows = input.reshape([shape[..D - 1].iter().product(), shape[D - 1]]);
    let product = |rows: Tensor<2>, weight: Tensor<2>, bias| module::linear(rows, weight.transpose(), bias);
    let output = match Adapter::on(weight) {
        None => product(rows, weight.val(), bias),
        Some(adapter) => {
            let thin = product(rows.clone(), adapter.down(), None);
            product(rows, weight.base(), bias) + product(thin, adapter.scaled_up(), None)
        }
    };
    shape[D - 1] = output.dims()[1];
    output.reshape(shape)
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
        return module::conv2d(input, weight.val(), bias, options);
    };
    let thin = module::conv2d(input.clone(), adapter.down(), None, options.clone());
    let pointwise = ConvOptions::new([1, 1], [0, 0], [1, 1], 1);
    module::conv2d(input, weight.base(), bias, options)
        + module::conv2d(thin, adapter.scaled_up(), None, pointwise)
}
