//! Layer norm, with a cube for each row.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::rows::{centred, row_moments, standardised};
use crate::gpu::buffer::grid;
use crate::gpu::sums::{across, total, units};
use crate::gpu::{Buffer, sums};
use crate::step::{Inputs, any};

/// See [`layer_norm`](crate::nn::layer_norm). None if the kernels do not take these tensors.
pub(crate) fn layer_norm<const D: usize>(
    x: &Tensor<D>,
    [weight, bias]: &[Tensor<1>; 2],
    epsilon: f64,
) -> Option<Tensor<D>> {
    let (inputs, [Some(x), Some(weight), Some(bias)]) =
        Inputs::<Buffer, 3>::of_one_type([any(x), any(weight), any(bias)])?
    else {
        return None;
    };
    let (width, epsilon, element, out) = (weight.count(), epsilon as f32, x.element(), x.empty_like());
    let (rows, size) = (x.count() / width, x.vector_size(width));
    let units = units(width / size);
    layer::launch(
        x.client(),
        grid(rows),
        units,
        size,
        x.arg(),
        weight.arg(),
        bias.arg(),
        out.arg(),
        epsilon,
        element,
    );

    let wanted = inputs.wanted;
    Some(inputs.attach_pass(out, move |gradient| {
        let (of_x, of_scales) =
            (x.empty_like(), x.empty([if wanted[1] { rows } else { 1 }, width], DType::F32));
        layer_back::launch(
            x.client(),
            grid(rows),
            units,
            size,
            x.arg(),
            weight.arg(),
            gradient.arg(),
            of_x.arg(),
            of_scales.arg(),
            epsilon,
            wanted[1],
            element,
        );
        let of_columns = |rows| sums::but_for(rows, [width, 1], x.dtype());
        [Some(of_x), wanted[1].then(|| of_columns(&of_scales)), wanted[2].then(|| of_columns(&gradient))]
    }))
}

#[cube(launch)]
fn layer<E: Float, N: Size>(
    x: &[Vector<E, N>],
    weight: &[Vector<E, N>],
    bias: &[Vector<E, N>],
    out: &mut [Vector<E, N>],
    epsilon: f32,
    #[define(E)] _type: ElemType,
) {
    let start = CUBE_POS * weight.len();
    if start >= x.len() {
        terminate!();
    }
    let (mean, variance) = row_moments(x, weight.len() * N::value());
    let scale = 1.0 / (variance + epsilon).sqrt();
    for index in range_stepped(UNIT_POS as usize, weight.len(), CUBE_DIM as usize) {
        let scaled = standardised(x[start + index], mean, scale) * Vector::cast_from(weight[index]);
        out[start + index] = Vector::cast_from(scaled + Vector::cast_from(bias[index]));
    }
}

#[cube(launch)]
fn layer_back<E: Float, N: Size>(
    x: &[Vector<E, N>],
    weight: &[Vector<E, N>],
    gradient: &[Vector<E, N>],
    of_x: &mut [Vector<E, N>],
    of_scales: &mut [Vector<f32, N>],
    epsilon: f32,
    #[comptime] wants_scales: bool,
    #[define(E)] _type: ElemType,
) {
    let (start, width) = (CUBE_POS * weight.len(), weight.len() * N::value());
    if start >= x.len() {
        terminate!();
    }
    let (mean, variance) = row_moments(x, width);
    let scale = 1.0 / (variance + epsilon).sqrt();
    let mut slope = 0.0f32;
    let mut level = 0.0f32;
    for index in range_stepped(UNIT_POS as usize, weight.len(), CUBE_DIM as usize) {
        let own = Vector::<f32, N>::cast_from(gradient[start + index]) * Vector::cast_from(weight[index]);
        slope += across(own * standardised(x[start + index], mean, scale));
        level += across(own);
    }
    let (slope, level) = (total(slope) / f32::cast_from(width), total(level) / f32::cast_from(width));
    for index in range_stepped(UNIT_POS as usize, weight.len(), CUBE_DIM as usize) {
        let (own, normed) = (
            Vector::<f32, N>::cast_from(gradient[start + index]),
            standardised(x[start + index], mean, scale),
        );
        of_x[start + index] =
            Vector::cast_from(centred(own * Vector::cast_from(weight[index]), normed, slope, level, scale));
        if wants_scales {
            of_scales[start + index] = own * normed;
        }
    }
}
