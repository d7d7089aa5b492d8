//! Layer arithmetic that applies an adapter as two thin products.

use burn::module::Param;
use burn::tensor::Tensor;
use burn::tensor::ops::ConvOptions;
use gradzoo_ops::nn::{self, Locality};

use crate::adapter::Adapter;
use crate::dropout::Dropout;

/// A linear layer whose `weight` is `[out, in]`: `[…, in]` to `[…, out]`.
pub fn linear<const D: usize>(
    input: Tensor<D>,
    weight: &Param<Tensor<2>>,
    bias: Option<Tensor<1>>,
) -> Tensor<D> {
    let Some(adapter) = Adapter::on(weight) else {
        return nn::linear(input, weight.val(), bias, None);
    };
    let (base, low_rank) = (weight.base(), Some((adapter.down(), adapter.up(), adapter.scale.value)));
    let gains = adapter.gains(base.clone().into()).map(|gains| gains.flatten::<1>(0, 1).unsqueeze::<D>());
    if gains.is_none() && adapter.scale.dropout.is_none() {
        return nn::linear(input, base, bias, low_rank);
    }
    let plain = |input| nn::linear(input, base.clone(), None, None);
    let product =
        |input| nn::linear(nn::linear(input, adapter.down(), None, None), adapter.scaled_up(), None, None);
    let output = combine(input, adapter.scale.dropout, gains, plain, product);
    match bias {
        Some(bias) => output + bias.unsqueeze(),
        None => output,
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
    conv2d_with(input, weight, bias, options, Locality::Exact)
}

/// [`conv2d`] with this `locality` in the layer's own product.
pub fn conv2d_with(
    input: Tensor<4>,
    weight: &Param<Tensor<4>>,
    bias: Option<Tensor<1>>,
    options: ConvOptions<2>,
    locality: Locality,
) -> Tensor<4> {
    let Some(adapter) = Adapter::on(weight).filter(|_| options.groups == 1) else {
        return nn::conv2d_with(input, weight.val(), bias, options, locality);
    };
    let base = weight.base();
    let product = |input| {
        let thin = nn::conv2d(input, adapter.down(), None, options.clone());
        nn::conv2d(thin, adapter.scaled_up(), None, ConvOptions::new([1, 1], [0, 0], [1, 1], 1))
    };
    let gains = adapter.gains(base.clone().into()).map(|gains| gains.swap_dims(0, 1));
    if gains.is_none() && adapter.scale.dropout.is_none() {
        let added = product(input.clone());
        return nn::conv2d_with(input, base, bias, options, locality) + added;
    }
    let plain = |input| nn::conv2d_with(input, base.clone(), None, options.clone(), locality);
    let output = combine(input, adapter.scale.dropout, gains, plain, product);
    match bias {
        Some(bias) => output + bias.reshape([1, -1, 1, 1]),
        None => output,
    }
}

/// A layer's output without its bias, as PEFT has it: all that the adapter adds is of the input after dropout.
fn combine<const D: usize>(
    input: Tensor<D>,
    dropout: Option<Dropout>,
    gains: Option<Tensor<D>>,
    plain: impl Fn(Tensor<D>) -> Tensor<D>,
    product: impl Fn(Tensor<D>) -> Tensor<D>,
) -> Tensor<D> {
    let whole = plain(input.clone());
    let thinned = match dropout {
        Some(dropout) => dropout.apply(input),
        None => input,
    };
    let Some(gains) = gains else {
        return whole + product(thinned);
    };
    if dropout.is_none() {
        return (whole + product(thinned)) * gains;
    }
    whole + plain(thinned.clone()) * (gains.clone() - 1.0) + product(thinned) * gains
}
