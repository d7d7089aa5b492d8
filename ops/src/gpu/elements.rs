//! Kernels that take each element by itself: a cast, GEGLU, and a step of AdamW.

use std::f32::consts::{FRAC_1_SQRT_2, TAU};

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::Buffer;
use super::buffer::grid;
use crate::AnyTensor;
use crate::cpu::elements::AdamStep;
use crate::step::{Inputs, any};

const UNITS: usize = 128;

/// A unit for each of `count` things.
pub(super) fn for_each(count: usize) -> (CubeCount, CubeDim) {
    (grid(count.div_ceil(UNITS)), CubeDim::new_1d(UNITS as u32))
}

#[cube]
fn position() -> usize {
    CUBE_POS * UNITS + UNIT_POS as usize
}

/// A `tensor` outside the graph in another narrow type. None if the kernel does not take it.
///
/// Burn's own cast pads each row to 16 bytes or more on CUDA, which nearly triples a 3×3 filter in half precision.
pub(crate) fn cast(tensor: &AnyTensor, dtype: DType) -> Option<AnyTensor> {
    if tensor.is_tracked()
        || tensor.dtype() == dtype
        || !matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
    {
        return None;
    }
    let (inputs, [Some(x)]) = Inputs::<Buffer, 1>::of([Some(tensor.clone())])? else {
        return None;
    };
    let (out, (cubes, units)) = (x.empty(x.dims().to_vec(), dtype), for_each(x.count()));
    convert::launch(x.client(), cubes, units, x.arg(), out.arg(), [x.element(), out.element()]);
    Some(inputs.attach_pass::<1>(out, |_| [None]).into())
}

#[cube(launch)]
fn convert<E: Float, O: Float>(x: &[E], out: &mut [O], #[define(E, O)] _types: [ElemType; 2]) {
    let own = position();
    if own < out.len() {
        out[own] = O::cast_from(f32::cast_from(x[own]));
    }
}

/// See [`geglu`](crate::nn::geglu). None if the kernel does not take this tensor.
pub(crate) fn geglu<const D: usize>(x: &Tensor<D>) -> Option<Tensor<D>> {
    let mut shape = x.dims();
    let (inputs, [x]) = Inputs::<Buffer, 1>::of([any(x)]).filter(|_| shape[D - 1].is_multiple_of(2))?;
    shape[D - 1] /= 2;
    let (x, width) = (x?, shape[D - 1]);
    let (out, size) = (x.empty(shape, x.dtype()), x.vector_size(width));
    let (cubes, units) = for_each(out.count() / size);
    gate::launch(x.client(), cubes, units, size, x.arg(), out.arg(), width / size, x.element());
    Some(inputs.attach_pass(out, move |gradient| {
        let of_x = x.empty_like();
        let ((cubes, units), width) = (for_each(gradient.count() / size), width / size);
        gate_back::launch(
            x.client(),
            cubes,
            units,
            size,
            x.arg(),
            gradient.arg(),
            of_x.arg(),
            width,
            x.element(),
        );
        [Some(of_x)]
    }))
}

/// The normal distribution function.
#[cube]
fn share_below<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    ((x * Vector::new(FRAC_1_SQRT_2)).erf() + Vector::new(1.0f32)) * Vector::new(0.5f32)
}

#[cube(launch)]
fn gate<E: Float, N: Size>(
    x: &[Vector<E, N>],
    out: &mut [Vector<E, N>],
    width: usize,
    #[define(E)] _type: ElemType,
) {
    let own = position();
    if own < out.len() {
        let first = own + own / width * width;
        let (value, gate) =
            (Vector::<f32, N>::cast_from(x[first]), Vector::<f32, N>::cast_from(x[first + width]));
        out[own] = Vector::cast_from(value * gate * share_below(gate));
    }
}

#[cube(launch)]
fn gate_back<E: Float, N: Size>(
    x: &[Vector<E, N>],
    gradient: &[Vector<E, N>],
    of_x: &mut [Vector<E, N>],
    width: usize,
    #[define(E)] _type: ElemType,
) {
    let own = position();
    if own < gradient.len() {
        let first = own + own / width * width;
        let (value, gate) =
            (Vector::<f32, N>::cast_from(x[first]), Vector::<f32, N>::cast_from(x[first + width]));
        let (gradient, share) = (Vector::<f32, N>::cast_from(gradient[own]), share_below(gate));
        let density = (gate * gate * Vector::new(-0.5f32)).exp() * Vector::new(comptime!(TAU.sqrt().recip()));
        of_x[first] = Vector::cast_from(gradient * gate * share);
        of_x[first + width] = Vector::cast_from(gradient * value * (share + gate * density));
    }
}

#[derive(CubeType, CubeLaunch)]
struct Rule {
    first_beta: f32,
    second_beta: f32,
    first_correction: f32,
    second_correction: f32,
    epsilon: f32,
    rate: f32,
    kept: f32,
}

/// The new weight and the new moments, all in f32. Without `moments` they start at zero.
pub(crate) fn adamw(
    step: AdamStep,
    weight: &Buffer,
    gradient: &Buffer,
    moments: Option<&[Buffer; 2]>,
) -> [Buffer; 3] {
    let AdamStep { betas, corrections, epsilon, rate, kept } = step;
    let (new, (cubes, units)) = ([(); 3].map(|()| weight.empty_like()), for_each(weight.count()));
    let [first, second] = moments.map_or([weight; 2], <[_; 2]>::each_ref);
    descend::launch(
        weight.client(),
        cubes,
        units,
        weight.arg(),
        gradient.arg(),
        first.arg(),
        second.arg(),
        new[0].arg(),
        new[1].arg(),
        new[2].arg(),
        RuleLaunch::new(betas[0], betas[1], corrections[0], corrections[1], epsilon, rate, kept),
        moments.is_some(),
    );
    new
}

#[cube(launch)]
fn descend(
    weight: &[f32],
    gradient: &[f32],
    first: &[f32],
    second: &[f32],
    new_weight: &mut [f32],
    new_first: &mut [f32],
    new_second: &mut [f32],
    rule: &Rule,
    #[comptime] has_moments: bool,
) {
    let own = position();
    if own < weight.len() {
        let gradient = gradient[own];
        let mut mean = gradient * (1.0 - rule.first_beta);
        let mut square = gradient * gradient * (1.0 - rule.second_beta);
        if has_moments {
            mean += first[own] * rule.first_beta;
            square += second[own] * rule.second_beta;
        }
        let deviation = (square / rule.second_correction).sqrt() + rule.epsilon;
        new_weight[own] = weight[own] * rule.kept - mean / rule.first_correction / deviation * rule.rate;
        new_first[own] = mean;
        new_second[own] = square;
    }
}
