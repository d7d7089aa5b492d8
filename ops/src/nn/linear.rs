//! The linear layer, with its adapter.

use burn::tensor::{DType, Tensor};

use super::plain::{self, LowRank};
use crate::cpu::affine::Affine;
use crate::cpu::matrix::Matrix;
use crate::cpu::pairs::Arithmetic;
use crate::cpu::product::{Factors, Left, column_sums, transpose};
use crate::cpu::stored::{Kept, Stored};
use crate::cpu::stored_matrix::StoredMatrix;
use crate::devices;
use crate::host::{Host, Inputs, arithmetic_of};
use crate::step::any;

/// `[…, in]` to `[…, out]`, by a `weight` `[out, in]`. An adapter is added as two thin products.
pub fn linear<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    adapter: Option<LowRank>,
) -> Tensor<D> {
    #[cfg(feature = "gpu")]
    if let Some(output) = crate::gpu::linear::linear(&x, &weight, bias.as_ref(), adapter.as_ref()) {
        return output;
    }
    let [down, up] = adapter.as_ref().map_or([None, None], |(down, up, _)| [any(down), any(up)]);
    let Some((inputs, [Some(x), Some(weight), bias, down, up])) =
        Inputs::of([any(&x), any(&weight), bias.as_ref().and_then(any), down, up])
    else {
        return plain::linear(x, weight, bias, adapter);
    };
    let (outputs, width, wanted) = (weight.dims()[0], weight.dims()[1], inputs.wanted);
    let (mut shape, scale) = (x.dims().to_vec(), adapter.map_or(1.0, |(.., scale)| scale as f32));
    assert!(
        shape[D - 1] == width && bias.iter().all(|bias| bias.dims() == [outputs]),
        "a linear layer of {width} inputs got {shape:?}"
    );
    let adapter = down.zip(up).map(|(down, up)| {
        let rank = down.dims()[0];
        assert!(down.dims()[1] == width && up.dims() == [outputs, rank], "the adapter must fit its layer");
        Adapter { down, up, rank, scale }
    });
    let (rows, arithmetic) = (shape[..D - 1].iter().product(), arithmetic_of(&[&x, &weight]));
    let layer = Layer { rows, inputs: width, outputs, weight, adapter, arithmetic };
    let (out, thin) = layer.forward(x.values().stored(), bias);
    shape[D - 1] = outputs;
    let (out, x) = (Host::new(out, shape, x.dtype()), (wanted[1] || wanted[3]).then_some(x));
    inputs.attach_as_stored(out, move |gradient| {
        let x = x.map(|x| x.values());
        layer.backward(gradient, x.as_ref().map(|x| x.stored()), &thin, wanted)
    })
}

/// Burn's `matmul` of two stacks of one size, except that a GPU never rounds its factors to TF32.
pub fn matmul<const D: usize>(left: Tensor<D>, right: Tensor<D>) -> Tensor<D> {
    let (mut shape, [depth, columns]) = (left.dims(), [D - 2, D - 1].map(|axis| right.dims()[axis]));
    let (stack, device): (usize, _) = (shape[..D - 2].iter().product(), left.device());
    assert_eq!(shape[..D - 2], right.dims()[..D - 2], "the two stacks must be of one size");
    // The kernel takes one matrix at a time. Without it, `linear` is Burn's product again.
    if left.dtype() != DType::F32 || stack == 0 || !devices::uses_tf32(&device) {
        return left.matmul(right);
    }
    let lefts = left.reshape([stack, shape[D - 2], depth]).chunk(stack, 0);
    let rights = right.reshape([stack, depth, columns]).chunk(stack, 0);
    let product = |(left, right): (Tensor<3>, Tensor<3>)| {
        linear(left, right.squeeze_dim::<2>(0).transpose(), None, None)
    };
    shape[D - 1] = columns;
    Tensor::cat(lefts.into_iter().zip(rights).map(product).collect(), 0).reshape(shape)
}

struct Layer {
    rows: usize,
    inputs: usize,
    outputs: usize,
    weight: Host,
    adapter: Option<Adapter>,
    arithmetic: Arithmetic,
}

struct Adapter {
    down: Host,
    up: Host,
    rank: usize,
    scale: f32,
}

impl Adapter {
    /// `left` times one of its matrices, times its scale: `[rows, rank]`.
    fn thin(&self, left: &dyn Left, right: Matrix<'_>, rows: usize) -> Vec<f32> {
        let mut thin = Factors::in_f32(left, &right).product([rows, self.rank]);
        thin.iter_mut().for_each(|value| *value *= self.scale);
        thin
    }
}

impl Layer {
    /// The output, and what lies between the two matrices of any adapter.
    fn forward(&self, x: Stored<'_>, bias: Option<Host>) -> (Kept, Vec<f32>) {
        let (left, weight, bias) =
            (StoredMatrix::new(x, self.inputs), self.weight.values(), bias.map(Host::into_floats));
        let right = StoredMatrix::new(weight.stored(), self.inputs).transposed();
        let affine = Affine {
            shape: [self.rows, self.outputs],
            bias: bias.as_deref(),
            factors: Factors { left: &left, right: &right, arithmetic: self.arithmetic },
            thin: None,
        };
        let Some(adapter) = &self.adapter else {
            return (affine.result(x.is_bf16()), Vec::new());
        };
        let (down, up) = (adapter.down.floats(), adapter.up.floats());
        let thin = adapter.thin(&left, Matrix::new(&down, self.inputs).transposed(), self.rows);
        let factors = [Matrix::new(&thin, adapter.rank), Matrix::new(&up, adapter.rank).transposed()];
        (Affine { thin: Some(factors), ..affine }.result(x.is_bf16()), thin)
    }

    /// The gradients of the input, the weight, the bias, the down matrix and the up matrix, as far as they are `wanted`.
    fn backward(
        &self,
        gradient: Stored<'_>,
        x: Option<Stored<'_>>,
        thin: &[f32],
        wanted: [bool; 5],
    ) -> [Option<Kept>; 5] {
        let Self { rows, inputs, outputs, arithmetic, .. } = *self;
        let (is_bf16, gradient) = (gradient.is_bf16(), StoredMatrix::new(gradient, outputs));
        let x = x.map(|x| StoredMatrix::new(x, inputs));
        let of_thin = self.adapter.as_ref().map(|adapter| {
            let up = adapter.up.floats();
            (
                adapter.thin(&gradient, Matrix::new(&up, adapter.rank), rows),
                adapter.down.floats(),
                adapter.rank,
            )
        });

        let of_x = wanted[0].then(|| {
            let weight = self.weight.values();
            let factors =
                Factors { left: &gradient, right: &StoredMatrix::new(weight.stored(), inputs), arithmetic };
            let thin = of_thin
                .as_ref()
                .map(|(of_thin, down, rank)| [Matrix::new(of_thin, *rank), Matrix::new(down, inputs)]);
            Affine { shape: [rows, inputs], bias: None, factors, thin }.result(is_bf16)
        });
        let of_weight = x.filter(|_| wanted[1]).map(|x| {
            Factors { left: &gradient.transposed(), right: &x, arithmetic }.product([outputs, inputs])
        });
        let of_bias = wanted[2].then(|| column_sums(&gradient, [rows, outputs]));
        let of_down = of_thin.as_ref().zip(x).filter(|_| wanted[3]).map(|((of_thin, _, rank), x)| {
            Factors::in_f32(&Matrix::new(of_thin, *rank).transposed(), &x).product([*rank, inputs])
        });
        let of_up = self.adapter.as_ref().filter(|_| wanted[4]).map(|&Adapter { rank, .. }| {
            let turned =
                Factors::in_f32(&Matrix::new(thin, rank).transposed(), &gradient).product([rank, outputs]);
            transpose(&turned, rank, outputs)
        });
        let [of_weight, of_bias, of_down, of_up] =
            [of_weight, of_bias, of_down, of_up].map(|own| own.map(Kept::F32));
        [of_x, of_weight, of_bias, of_down, of_up]
    }
}
