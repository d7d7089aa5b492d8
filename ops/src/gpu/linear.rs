//! The linear layer, with its adapter.

use burn::tensor::Tensor;

use super::factor::Factor;
use super::product::Product;
use super::{Buffer, sums};
use crate::nn::LowRank;
use crate::step::{Inputs, any};

/// See [`linear`](crate::nn::linear). None if the kernel does not take these tensors.
pub(crate) fn linear<const D: usize>(
    x: &Tensor<D>,
    weight: &Tensor<2>,
    bias: Option<&Tensor<1>>,
    adapter: Option<&LowRank>,
) -> Option<Tensor<D>> {
    let (x_shape, [outputs, width]) = (x.dims(), weight.dims());
    let ending =
        |last| std::array::from_fn::<_, D, _>(|axis| if axis == D - 1 { last } else { x_shape[axis] });
    let (rank, scale) = adapter.map_or((1, 1.0), |(down, _, scale)| (down.dims()[0], *scale as f32));
    let (shape, thin_shape) = (ending(outputs), ending(rank));
    let fits = x_shape[D - 1] == width
        && bias.is_none_or(|bias| bias.dims() == [outputs])
        && adapter.is_none_or(|(down, up, _)| [down.dims(), up.dims()] == [[rank, width], [outputs, rank]])
        && Buffer::can_hold(ending(outputs.max(rank)).iter().product());
    let [down, up] = adapter.map_or([None, None], |(down, up, _)| [any(down), any(up)]);
    let (inputs, [Some(x), Some(weight), bias, down, up]) =
        Inputs::<Buffer, 5>::of_one_type([any(x), any(weight), bias.and_then(any), down, up])
            .filter(|_| fits)?
    else {
        return None;
    };

    let thin_product = move |left: &Buffer, right: Factor<'_>| {
        Product { scale, ..Product::of(Factor::rows(left), right) }.result(thin_shape)
    };
    let adapter = down.zip(up).map(|(down, up)| (thin_product(&x, Factor::rows(&down)), down, up));
    let thin = adapter.as_ref().map(|(thin, _, up)| [thin, up].map(Factor::rows));
    let product = Product::of(Factor::rows(&x), Factor::rows(&weight));
    let out = Product { thin, bias: bias.as_ref(), ..product }.result(shape);

    let wanted = inputs.wanted;
    let x = (wanted[1] || wanted[3]).then_some(x);
    Some(inputs.attach_pass(out, move |gradient| {
        let of_thin = adapter.as_ref().filter(|_| wanted[0] || wanted[3]);
        let of_thin = of_thin.map(|(_, down, up)| (thin_product(&gradient, columns(up)), down));
        let of_x = wanted[0].then(|| {
            let thin = of_thin.as_ref().map(|(of_thin, down)| [Factor::rows(of_thin), columns(down)]);
            Product { thin, ..Product::of(Factor::rows(&gradient), columns(&weight)) }.result(x_shape)
        });
        let of_down = of_thin.as_ref().zip(x.as_ref()).filter(|_| wanted[3]);
        [
            of_x,
            x.as_ref().filter(|_| wanted[1]).map(|x| over_rows(&gradient, x)),
            wanted[2].then(|| sums::but_for(&gradient, [outputs, 1], gradient.dtype())),
            of_down.map(|((of_thin, _), x)| over_rows(of_thin, x)),
            adapter.as_ref().filter(|_| wanted[4]).map(|(thin, ..)| over_rows(&gradient, thin)),
        ]
    }))
}

fn columns(matrix: &Buffer) -> Factor<'_> {
    Factor::rows(matrix).turned()
}

/// The transpose of `left` times `right`, which is a weight's gradient.
fn over_rows(left: &Buffer, right: &Buffer) -> Buffer {
    let [left, right] = [left, right].map(columns);
    Product::of(left, right).result([left.length, right.length])
}
