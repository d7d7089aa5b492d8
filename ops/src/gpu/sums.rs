//! Sums over a cube, and over the axes of a tensor.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::Buffer;
use super::buffer::grid;
use crate::step::Place;

const FEW_UNITS: usize = 32;
const MOST_UNITS: usize = 256;
/// The elements whose squares one cube adds up.
const STRETCH: usize = 1 << 15;
/// They bring the smallest and the largest elements to where their squares fit in f32.
const UP: f32 = 1e27;
const DOWN: f32 = 1e-24;

/// The units of a cube that goes through this many `loads`. Each number of them is a kernel to compile.
pub(super) fn units(loads: usize) -> CubeDim {
    CubeDim::new_1d(if loads <= MOST_UNITS { FEW_UNITS } else { MOST_UNITS } as u32)
}

/// The sum of all units' values, which all get. It uses no operation of planes, which some drivers lack.
#[cube]
pub(super) fn total(value: f32) -> f32 {
    let mut parts = Shared::<[f32]>::new_slice(MOST_UNITS);
    let unit = UNIT_POS as usize;
    sync_cube();
    parts[unit] = value;
    sync_cube();
    if unit < FEW_UNITS {
        let mut sum = 0.0f32;
        for other in range_stepped(unit, CUBE_DIM as usize, FEW_UNITS) {
            sum += parts[other];
        }
        parts[unit] = sum;
    }
    sync_cube();
    let mut sum = 0.0f32;
    for other in 0..FEW_UNITS {
        sum += parts[other];
    }
    sum
}

/// The sum of a vector's elements.
#[cube]
pub(super) fn across<N: Size>(values: Vector<f32, N>) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for index in 0..N::value() {
        sum += values.extract(index);
    }
    sum
}

/// `values` as `[…, kept, inner]`, added up to `[kept]` in this type.
pub(super) fn but_for(values: &Buffer, [kept, inner]: [usize; 2], dtype: DType) -> Buffer {
    let (out, count) = (values.empty([kept], dtype), values.count() / kept);
    let types = [values.element(), out.element()];
    add_up::launch(values.client(), grid(kept), units(count), values.arg(), out.arg(), count, inner, types);
    out
}

#[cube(launch)]
fn add_up<E: Float, O: Float>(
    values: &[E],
    out: &mut [O],
    count: usize,
    inner: usize,
    #[define(E, O)] _types: [ElemType; 2],
) {
    if CUBE_POS >= out.len() {
        terminate!();
    }
    let mut sum = 0.0f32;
    for index in range_stepped(UNIT_POS as usize, count, CUBE_DIM as usize) {
        sum += f32::cast_from(values[(index / inner * out.len() + CUBE_POS) * inner + index % inner]);
    }
    let sum = total(sum);
    if UNIT_POS == 0 {
        out[CUBE_POS] = O::cast_from(sum);
    }
}

/// Fills `out` with the sum of `layers` of its size, which are f32.
pub(super) fn of_layers(layers: &Buffer, out: &Buffer) {
    let size = layers.vector_size(out.count());
    let (cubes, units) = (grid(out.count().div_ceil(size * MOST_UNITS)), CubeDim::new_1d(MOST_UNITS as u32));
    stack::launch(out.client(), cubes, units, size, layers.arg(), out.arg(), out.element());
}

#[cube(launch)]
fn stack<O: Float, N: Size>(
    layers: &[Vector<f32, N>],
    out: &mut [Vector<O, N>],
    #[define(O)] _type: ElemType,
) {
    let own = CUBE_POS * CUBE_DIM as usize + UNIT_POS as usize;
    if own < out.len() {
        let mut sum = Vector::<f32, N>::zeroed();
        for index in range_stepped(own, layers.len(), out.len()) {
            sum += layers[index];
        }
        out[own] = Vector::cast_from(sum);
    }
}

/// The sum of the squares of all elements of some `tensors` on one device, with one read.
pub(crate) fn of_squares(tensors: &[Buffer]) -> f64 {
    let stretches = |tensor: &Buffer| tensor.count().div_ceil(STRETCH);
    let parts = tensors[0].empty([3 * tensors.iter().map(stretches).sum::<usize>()], DType::F32);
    let mut start = 0;
    for own in tensors {
        let (cubes, units) = (grid(stretches(own)), CubeDim::new_1d(MOST_UNITS as u32));
        add_squares::launch(
            own.client(),
            cubes,
            units,
            own.arg(),
            parts.arg(),
            start,
            UP,
            DOWN,
            own.element(),
        );
        start += stretches(own);
    }
    let parts = Vec::from_iter(Tensor::<1>::into_data(parts.into_tensor()).iter::<f64>());
    let sound = |&[raised, plain, lowered]: &[f64; 3]| match plain {
        ..1e-24 => raised / f64::from(UP).powi(2),
        _ if plain.is_finite() => plain,
        _ => lowered / f64::from(DOWN).powi(2),
    };
    parts.as_chunks().0.iter().map(sound).sum()
}

/// Three sums for each stretch: of the elements times `up`, as they are, and times `down`. One of them is within f32.
#[cube(launch)]
fn add_squares<E: Float>(
    values: &[E],
    parts: &mut [f32],
    first_part: usize,
    up: f32,
    down: f32,
    #[define(E)] _type: ElemType,
) {
    let start = CUBE_POS * STRETCH;
    if start >= values.len() {
        terminate!();
    }
    let mut raised = 0.0f32;
    let mut plain = 0.0f32;
    let mut lowered = 0.0f32;
    for index in
        range_stepped(start + UNIT_POS as usize, values.len().min(start + STRETCH), CUBE_DIM as usize)
    {
        let value = f32::cast_from(values[index]);
        raised += (value * up) * (value * up);
        plain += value * value;
        lowered += (value * down) * (value * down);
    }
    let (raised, plain, lowered) = (total(raised), total(plain), total(lowered));
    if UNIT_POS == 0 {
        let own = 3 * (first_part + CUBE_POS);
        parts[own] = raised;
        parts[own + 1] = plain;
        parts[own + 2] = lowered;
    }
}
