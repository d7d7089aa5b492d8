//! Convolutions, the activations of a feed-forward, and the change between pixels and tokens.

use burn::tensor::ops::ConvOptions;
use burn::tensor::{Tensor, module};

use super::plain;
use crate::cpu::conv::{Conv, Locality};
use crate::cpu::pairs::Arithmetic;
use crate::cpu::{elements, product};
use crate::host::{Host, Inputs, arithmetic_of};
use crate::step::any;

/// Burn's `conv2d`: `[B, in, H, W]` by a `weight` `[out, in, height, width]`.
pub fn conv2d(
    x: Tensor<4>,
    weight: Tensor<4>,
    bias: Option<Tensor<1>>,
    options: ConvOptions<2>,
) -> Tensor<4> {
    conv2d_with(x, weight, bias, options, Locality::Exact)
}

/// [`conv2d`], which with a loose `locality` takes little more than half the time in a wide 3×3 layer.
pub fn conv2d_with(
    x: Tensor<4>,
    weight: Tensor<4>,
    bias: Option<Tensor<1>>,
    options: ConvOptions<2>,
    locality: Locality,
) -> Tensor<4> {
    let ([batch, channels, height, width], [outputs, own, tall, wide]) = (x.dims(), weight.dims());
    let ConvOptions { stride, padding, dilation, groups } = options.clone();
    let conv = Conv {
        inputs: channels,
        outputs,
        size: [height, width],
        kernel: [tall, wide],
        stride,
        padding,
        locality,
        arithmetic: Arithmetic::F32,
    };
    let is_usual = |axis: usize| {
        let ((before, after), kernel) = (padding[axis], conv.kernel[axis]);
        before.max(after) < kernel && before + conv.size[axis] + after >= kernel && dilation[axis] == 1
    };
    let fits = groups == 1
        && own == channels
        && is_usual(0)
        && is_usual(1)
        && bias.iter().all(|bias| bias.dims() == [outputs]);
    #[cfg(feature = "gpu")]
    if fits
        && let Some(out) = crate::gpu::conv::conv2d(&x, &weight, bias.as_ref(), &options, conv.output_size())
    {
        return out;
    }
    let Some((inputs, [Some(x), Some(weight), bias])) =
        Inputs::of([any(&x), any(&weight), bias.as_ref().and_then(any)]).filter(|_| fits)
    else {
        return module::conv2d(x, weight, bias, options);
    };
    let conv = Conv { arithmetic: arithmetic_of(&[&x, &weight]), ..conv };
    let ([height, width], wanted) = (conv.output_size(), inputs.wanted);
    let out = conv.forward(&x.floats(), weight.values().stored(), bias.map(Host::into_floats).as_deref());
    let (out, x) = (Host::new(out, [batch, outputs, height, width], x.dtype()), wanted[1].then_some(x));
    inputs.attach(out, move |gradient| {
        let of_x = wanted[0].then(|| conv.input_gradient(gradient, weight.values().stored()));
        [
            of_x,
            x.map(|x| conv.weight_gradient(gradient, &x.floats())),
            wanted[2].then(|| conv.bias_gradient(gradient)),
        ]
    })
}

/// The exact GELU.
pub fn gelu<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    let shape = x.dims();
    let Some((inputs, [Some(x)])) = Inputs::of([any(&x)]) else {
        return plain::gelu(x);
    };
    let out = Host::new(elements::gelus(&x.floats()), shape, x.dtype());
    inputs.attach(out, move |gradient| [Some(elements::gelus_gradient(&x.floats(), gradient))])
}

/// The first half of the last dimension, times the exact GELU of the second half.
pub fn geglu<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    #[cfg(feature = "gpu")]
    if let Some(out) = crate::gpu::elements::geglu(&x) {
        return out;
    }
    let mut shape = x.dims();
    let Some((inputs, [Some(x)])) = Inputs::of([any(&x)]).filter(|_| shape[D - 1].is_multiple_of(2)) else {
        return plain::geglu(x);
    };
    shape[D - 1] /= 2;
    let out = Host::new(elements::geglu(x.values().stored(), shape[D - 1]), shape, x.dtype());
    inputs.attach_as_stored(out, move |gradient| {
        [Some(elements::geglu_gradient(x.values().stored(), gradient, shape[D - 1]))]
    })
}

/// `[B, M, N]` to `[B, N, M]`. On the CPU it is copied in tiles, since Burn is slow on a view whose rows are not whole.
pub fn transpose(x: Tensor<3>) -> Tensor<3> {
    let [batch, rows, columns] = x.dims();
    let Some((inputs, [Some(x)])) = Inputs::of([any(&x)]) else {
        // Going through one dimension copies, here and in the backward pass. The kernels that follow would each copy a view.
        return x
            .reshape([-1])
            .reshape([batch, rows, columns])
            .swap_dims(1, 2)
            .reshape([-1])
            .reshape([batch, columns, rows]);
    };
    let out = Host::new(product::transpose(&x.floats(), rows, columns), [batch, columns, rows], x.dtype());
    inputs.attach(out, move |gradient| [Some(product::transpose(gradient, columns, rows))])
}
