//! Attention whose memory grows with the number of tokens, and not with its square.

use burn::tensor::Tensor;

use super::plain;
use crate::cpu::attention::Attention;
use crate::host::{Host, Inputs, any, arithmetic_of};
use crate::{AnyTensor, cast, custom_vjp, supports_custom_vjp, widened};

/// The most scores that a GPU holds at once: 128 MB of them.
const MOST_SCORES: usize = 1 << 25;

/// Multi-head attention of queries `[B, N, D]` to keys and values `[B, M, D]`, giving `[B, N, D]`.
///
/// The scores and their softmax are in f32 at least: those of SD 2.1 overflow f16. If it `is_causal`, query `n` sees
/// the keys up to `n`.
pub fn attention(
    queries: Tensor<3>,
    keys: Tensor<3>,
    values: Tensor<3>,
    heads: usize,
    is_causal: bool,
) -> Tensor<3> {
    let (shape @ [batch, length, width], count) = (queries.dims(), keys.dims()[1]);
    let fits = width.is_multiple_of(heads) && [keys.dims(), values.dims()] == [[batch, count, width]; 2];
    let Some((inputs, [Some(queries), Some(keys), Some(values)])) =
        Inputs::of([&queries, &keys, &values].map(any)).filter(|_| fits)
    else {
        let band = (MOST_SCORES / (batch * heads * count).max(1)).max(16);
        return if is_causal || length <= band || !supports_custom_vjp(&queries.device()) {
            plain::attention(queries, keys, values, heads, is_causal)
        } else {
            attention_in_bands(queries, keys, values, heads, band)
        };
    };
    let arithmetic = arithmetic_of(&[&queries, &keys, &values]);
    let attention =
        Attention { queries: length, keys: count, heads, width: width / heads, is_causal, arithmetic };
    let (out, totals) = attention.forward([&queries.floats(), &keys.floats(), &values.floats()]);
    let (out, all) = (Host::new(out, shape, values.dtype()), inputs.wanted[1] || inputs.wanted[2]);
    inputs.attach(out.clone(), move |gradient| {
        attention
            .backward(
                [&queries.floats(), &keys.floats(), &values.floats()],
                (&out.floats(), &totals),
                gradient,
                all,
            )
            .map(Some)
    })
}

/// [`attention`] without a mask, for any device. It takes `band` queries at a time, and runs them again in the backward pass.
pub fn attention_in_bands(
    queries: Tensor<3>,
    keys: Tensor<3>,
    values: Tensor<3>,
    heads: usize,
    band: usize,
) -> Tensor<3> {
    let (length, parents) = (queries.dims()[1], [queries, keys, values].map(AnyTensor::from));
    let inputs = parents.each_ref().map(|parent| parent.without_autodiff().into_ranked::<3>());
    let bands = move |all: Tensor<3>| {
        (0..length).step_by(band).map(move |start| all.clone().narrow(1, start, band.min(length - start)))
    };
    let outputs = bands(inputs[0].clone())
        .map(|queries| plain::attention(queries, inputs[1].clone(), inputs[2].clone(), heads, false));
    let device = parents
        .iter()
        .map(AnyTensor::device)
        .find(|device| device.is_autodiff())
        .unwrap_or_else(|| parents[0].device());
    let output = AnyTensor::from(Tensor::cat(outputs.collect(), 1)).constant_on(&device);

    let backward = move |mut gradients: Vec<Option<AnyTensor>>| {
        let Some(gradient) = gradients.swap_remove(0) else {
            return Vec::new();
        };
        let (mut of_queries, mut shared) = (Vec::new(), [None, None]);
        for (queries, gradient) in bands(inputs[0].clone()).zip(bands(gradient.into_ranked())) {
            let leaves =
                [queries, inputs[1].clone(), inputs[2].clone()].map(|input| input.autodiff().require_grad());
            let [queries, keys, values] = leaves.clone();
            let mut found = (widened(plain::attention(queries, keys, values, heads, false))
                * widened(gradient))
            .sum()
            .backward();
            let [own, rest @ ..] = leaves.map(|leaf| leaf.grad_remove(&mut found));
            of_queries.extend(own);
            for (sum, term) in shared.iter_mut().zip(rest) {
                *sum =
                    sum.take().into_iter().chain(term.map(widened)).reduce(|sum: Tensor<3>, term| sum + term);
            }
        }
        let [of_keys, of_values] = shared;
        let all = [Some(Tensor::cat(of_queries, 1)), of_keys, of_values].into_iter().zip(&inputs);
        all.map(|(gradient, input)| Some(cast(gradient?, input.dtype()).into())).collect()
    };
    custom_vjp(vec![output], &parents, backward).swap_remove(0).into_ranked()
}
