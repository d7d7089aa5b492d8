//! Attention for any device, which keeps no scores. The backward pass computes them again, a band of queries at a time.
//!
//! A GPU takes this way for a head that is too wide for the flash kernels, as a VAE's is.

use std::ops::Range;

use burn::tensor::{Tensor, activation};

use super::matmul;
use crate::{AnyTensor, cast, custom_vjp, widened};

/// [`attention`](super::attention) without a mask. It takes `band` queries at a time, of one sample or of whole ones.
pub fn attention_in_bands(
    queries: Tensor<3>,
    keys: Tensor<3>,
    values: Tensor<3>,
    heads: usize,
    band: usize,
) -> Tensor<3> {
    let parents = [queries, keys, values].map(AnyTensor::from);
    let inputs = parents.each_ref().map(|parent| split(parent.without_autodiff().into_ranked(), heads));
    let bands = Bands { inputs, band };
    let devices = parents.each_ref().map(AnyTensor::device);
    let device = devices.iter().find(|device| device.is_autodiff()).unwrap_or(&devices[0]);
    let output = AnyTensor::from(join(bands.forward())).constant_on(device);

    let wants_all = parents[1].is_tracked() || parents[2].is_tracked();
    let backward = move |mut gradients: Vec<Option<AnyTensor>>| {
        let Some(gradient) = gradients.swap_remove(0) else {
            return Vec::new();
        };
        let found = bands.backward(&split(gradient.into_ranked(), heads), wants_all);
        found.into_iter().map(|gradient| Some(join(gradient).into())).collect()
    };
    custom_vjp(vec![output], &parents, backward).swap_remove(0).into_ranked()
}

/// `[B, N, H * W]` to `[B, H, N, W]`.
fn split(tokens: Tensor<3>, heads: usize) -> Tensor<4> {
    let [batch, length, width] = tokens.dims();
    tokens.reshape([batch, length, heads, width / heads]).swap_dims(1, 2)
}

/// The way back.
fn join(heads: Tensor<4>) -> Tensor<3> {
    heads.swap_dims(1, 2).flatten(2, 3)
}

struct Bands {
    /// The queries, the keys and the values, each `[B, H, N, W]`.
    inputs: [Tensor<4>; 3],
    band: usize,
}

impl Bands {
    fn forward(&self) -> Tensor<4> {
        let of_samples = |samples: Range<usize>| {
            let [queries, keys, values] = self.inputs.each_ref().map(|all| part(all, 0, samples.clone()));
            let of_band = |band| matmul(weights(part(&queries, 2, band), keys.clone()), values.clone());
            Tensor::cat(self.queries().map(of_band).collect(), 2)
        };
        cast(Tensor::cat(self.samples().map(of_samples).collect(), 0), self.inputs[2].dtype())
    }

    /// The gradient of the queries, and if it `wants_all` those of the keys and the values.
    fn backward(&self, gradient: &Tensor<4>, wants_all: bool) -> Vec<Tensor<4>> {
        let mut parts = vec![Vec::new(); if wants_all { 3 } else { 1 }];
        for samples in self.samples() {
            let inputs = self.inputs.each_ref().map(|all| part(all, 0, samples.clone()));
            let found = self.backward_of_samples(inputs, &part(gradient, 0, samples), wants_all);
            for ((parts, gradient), input) in parts.iter_mut().zip(found).zip(&self.inputs) {
                parts.push(cast(gradient, input.dtype()));
            }
        }
        parts.into_iter().map(|parts| Tensor::cat(parts, 0)).collect()
    }

    fn backward_of_samples(
        &self,
        inputs: [Tensor<4>; 3],
        gradient: &Tensor<4>,
        wants_all: bool,
    ) -> [Tensor<4>; 3] {
        let [queries, keys, values] = inputs;
        let (mut of_queries, mut of_keys, mut of_values) =
            (Vec::new(), keys.zeros_like(), values.zeros_like());
        for band in self.queries() {
            let (queries, gradient) = (part(&queries, 2, band.clone()), part(gradient, 2, band));
            let weights = weights(queries.clone(), keys.clone());
            let of_weights = matmul(gradient.clone(), values.clone().transpose());
            let mean = (of_weights.clone() * weights.clone()).sum_dim(3);
            let of_scores = (of_weights - mean) * weights.clone() * scale(&keys);
            of_queries.push(matmul(of_scores.clone(), keys.clone()));
            if wants_all {
                of_keys = of_keys + matmul(of_scores.transpose(), queries);
                of_values = of_values + matmul(weights.transpose(), gradient);
            }
        }
        [Tensor::cat(of_queries, 2), of_keys, of_values]
    }

    fn samples(&self) -> impl Iterator<Item = Range<usize>> {
        let [batch, _, length, _] = self.inputs[0].dims();
        stretches(batch, (self.band / length).max(1))
    }

    fn queries(&self) -> impl Iterator<Item = Range<usize>> {
        stretches(self.inputs[0].dims()[2], self.band)
    }
}

fn stretches(all: usize, length: usize) -> impl Iterator<Item = Range<usize>> {
    (0..all).step_by(length).map(move |start| start..all.min(start + length))
}

/// A stretch of one `axis`, in f32 at least.
fn part(all: &Tensor<4>, axis: usize, stretch: Range<usize>) -> Tensor<4> {
    widened(all.clone().narrow(axis, stretch.start, stretch.len()))
}

fn scale(keys: &Tensor<4>) -> f64 {
    (keys.dims()[3] as f64).sqrt().recip()
}

fn weights(queries: Tensor<4>, keys: Tensor<4>) -> Tensor<4> {
    let scale = scale(&keys);
    activation::softmax(matmul(queries, keys.transpose()) * scale, 3)
}
