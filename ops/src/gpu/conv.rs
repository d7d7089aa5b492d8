//! A convolution and its gradients, each as one product whose patches are never written out.

use burn::tensor::Tensor;
use burn::tensor::ops::ConvOptions;

use super::factor::{Factor, Patches, Window};
use super::product::Product;
use super::{Buffer, sums};
use crate::step::{Inputs, any};

/// See [`conv2d`](crate::nn::conv2d), without groups or dilation. None if the kernel does not take these tensors.
pub(crate) fn conv2d(
    x: &Tensor<4>,
    weight: &Tensor<4>,
    bias: Option<&Tensor<1>>,
    options: &ConvOptions<2>,
    [height, width]: [usize; 2],
) -> Option<Tensor<4>> {
    let (x_shape @ [batch, channels, ..], filters @ [outputs, _, tall, wide]) = (x.dims(), weight.dims());
    let (shape, pixels) = ([batch, outputs, height, width], height * width);
    let (inputs, [Some(x), Some(weight), bias]) =
        Inputs::<Buffer, 3>::of_one_type([any(x), any(weight), bias.and_then(any)])
            .filter(|_| Buffer::can_hold(shape.iter().product()))?
    else {
        return None;
    };
    let window = Window { size: [tall, wide], stride: options.stride, is_transposed: false };
    let padding = options.padding.map(|(before, _)| before);
    let forward = Patches { window, across: width, padding };

    let product = Product::of(
        Factor::runs(&weight, outputs, channels * tall * wide),
        taps(&x, forward, height).turned(),
    );
    let out = Product { bias: bias.as_ref(), pixels: Some(pixels), ..product }.result(shape);

    let wanted = inputs.wanted;
    let x = wanted[1].then_some(x);
    Some(inputs.attach_pass(out, move |gradient| {
        let of_x = wanted[0].then(|| {
            let backward =
                Patches { window: Window { is_transposed: true, ..window }, across: x_shape[3], padding };
            // A copy with each input's taps side by side costs less than gathering them.
            let swapped = (tall * wide > 1).then(|| weight.swapped());
            let filters = match &swapped {
                Some(swapped) => Factor::runs(swapped, channels, outputs * tall * wide),
                None => Factor::runs(&weight, outputs, channels).turned(),
            };
            let product = Product::of(filters, taps(&gradient, backward, x_shape[2]).turned());
            Product { pixels: Some(x_shape[2] * x_shape[3]), ..product }.result(x_shape)
        });
        let of_weight = x.map(|x| {
            Product::of(Factor::runs(&gradient, outputs, pixels), taps(&x, forward, height)).result(filters)
        });
        [of_x, of_weight, wanted[2].then(|| sums::but_for(&gradient, [outputs, pixels], gradient.dtype()))]
    }))
}

/// A line for each tap of each channel of the `pictures`, with the window in this many `rows` of places.
fn taps(pictures: &Buffer, patches: Patches, rows: usize) -> Factor<'_> {
    let (Window { size, stride, .. }, dims) = (patches.window, pictures.dims());
    let (lines, run) = (dims[1] * size[0] * size[1], rows * patches.across);
    let is_each_pixel = [size, stride] == [[1, 1]; 2];
    let patches = (!is_each_pixel).then_some(patches);
    Factor { values: pictures, lines, length: dims[0] * run, run, runs_deep: true, patches }
}
