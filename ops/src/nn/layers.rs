//! Linear layers, convolutions, the activations of a feed-forward, and the change between pixels and tokens.

use burn::tensor::ops::ConvOptions;
use burn::tensor::{Tensor, module};

use super::plain::{self, LowRank};
use crate::AnyTensor;
use crate::cpu::conv::{Conv, Locality};
use crate::cpu::elements;
use crate::cpu::matrix::Matrix;
use crate::cpu::product::{self, add_product, column_sums, product};
use crate::host::{Host, Inputs};

pub(super) fn any<const D: usize>(tensor: &Tensor<D>) -> Option<AnyTensor> {
    Some(tensor.clone().into())
}

/// `[…, in]` to `[…, out]`, by a `weight` `[out, in]`. An adapter is added as two thin products.
pub fn linear<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    adapter: Option<LowRank>,
) -> Tensor<D> {
    let [down, up] = adapter.as_ref().map_or([None, None], |(down, up, _)| [any(down), any(up)]);
    let Some((inputs, [Some(x), Some(weight), bias, down, up])) =
        Inputs::of([any(&x), any(&weight), bias.as_ref().and_then(any), down, up])
    else {
        return plain::linear(x, weight, bias, adapter);
    };
    let (wide, narrow, wanted) = (weight.dims()[0], weight.dims()[1], inputs.wanted);
    let (mut shape, scale) = (x.dims().to_vec(), adapter.map_or(1.0, |(.., scale)| scale as f32));
    assert!(
        shape[D - 1] == narrow && bias.iter().all(|bias| bias.dims() == [wide]),
        "a linear layer of {narrow} inputs got {shape:?}"
    );
    let (values, rows) = (x.floats(), shape[..D - 1].iter().product::<usize>());
    let mut out = bias.map_or_else(|| vec![0.0; rows * wide], |bias| bias.floats().repeat(rows));
    add_product(
        &mut out,
        wide,
        &Matrix::new(&values, narrow),
        &weight.weights().stored().matrix(narrow).transposed(),
    );
    let scaled = move |values: Vec<f32>| Vec::from_iter(values.into_iter().map(|value| value * scale));
    let adapter = down.zip(up).map(|(down, up)| {
        let rank = down.dims()[0];
        assert!(down.dims()[1] == narrow && up.dims() == [wide, rank], "the adapter must fit its layer");
        let thin =
            scaled(product(Matrix::new(&values, narrow), Matrix::new(&down.floats(), narrow).transposed()));
        add_product(&mut out, wide, &Matrix::new(&thin, rank), &Matrix::new(&up.floats(), rank).transposed());
        (down, up, thin, rank)
    });
    shape[D - 1] = wide;
    let (out, x) = (Host::new(out, shape, x.dtype()), (wanted[1] || wanted[3]).then_some(x));
    inputs.attach(out, move |values| {
        let (gradient, x) = (Matrix::new(values, wide), x.map(Host::into_floats));
        let times_x = |left: Matrix<'_>, is_wanted: bool| {
            Some(product(left.transposed(), Matrix::new(x.as_ref().filter(|_| is_wanted)?, narrow)))
        };
        let mut of_x = wanted[0].then(|| {
            let mut of_x = vec![0.0; rows * narrow];
            add_product(&mut of_x, narrow, &gradient, &weight.weights().stored().matrix(narrow));
            of_x
        });
        let (of_down, of_up) = adapter.map_or((None, None), |(down, up, thin, rank)| {
            let of_thin = scaled(product(gradient, Matrix::new(&up.floats(), rank)));
            let of_thin = Matrix::new(&of_thin, rank);
            of_x.iter_mut()
                .for_each(|of_x| add_product(of_x, narrow, &of_thin, &Matrix::new(&down.floats(), narrow)));
            let of_up =
                || product::transpose(&product(Matrix::new(&thin, rank).transposed(), gradient), rank, wide);
            (times_x(of_thin, wanted[3]), wanted[4].then(of_up))
        });
        [of_x, times_x(gradient, wanted[1]), wanted[2].then(|| column_sums(values, wide)), of_down, of_up]
    })
}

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
    let Some((inputs, [Some(x), Some(weight), bias])) =
        Inputs::of([any(&x), any(&weight), bias.as_ref().and_then(any)]).filter(|_| fits)
    else {
        return module::conv2d(x, weight, bias, options);
    };
    let ([height, width], wanted) = (conv.output_size(), inputs.wanted);
    let out = conv.forward(&x.floats(), weight.weights().stored(), bias.map(Host::into_floats).as_deref());
    let (out, x) = (Host::new(out, [batch, outputs, height, width], x.dtype()), wanted[1].then_some(x));
    inputs.attach(out, move |gradient| {
        let of_x = wanted[0].then(|| conv.input_gradient(gradient, weight.weights().stored()));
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
    let mut shape = x.dims();
    let Some((inputs, [Some(x)])) = Inputs::of([any(&x)]).filter(|_| shape[D - 1].is_multiple_of(2)) else {
        return plain::geglu(x);
    };
    shape[D - 1] /= 2;
    let out = Host::new(elements::geglu(&x.floats(), shape[D - 1]), shape, x.dtype());
    inputs.attach(out, move |gradient| [Some(elements::geglu_gradient(&x.floats(), gradient, shape[D - 1]))])
}

/// `[B, M, N]` to `[B, N, M]`. On the CPU it is copied in tiles, since Burn is slow on a view whose rows are not whole.
pub fn transpose(x: Tensor<3>) -> Tensor<3> {
    let [batch, rows, columns] = x.dims();
    let Some((inputs, [Some(x)])) = Inputs::of([any(&x)]) else {
        // Going through one dimension copies, here and in the backward pass. Without that, Burn's fusion gives wrong
        // gradients where the view is reshaped to a picture of one row and then meets a broadcast.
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
