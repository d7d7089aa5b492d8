//! Group norm.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::rows::{centred, row_moments, standardised};
use crate::cpu::norm::GroupNorm;
use crate::gpu::buffer::grid;
use crate::gpu::sums::{across, total, units};
use crate::gpu::{Buffer, sums};
use crate::step::{Inputs, any};

/// See [`group_norm`](crate::nn::group_norm). None if the kernels do not take these tensors.
///
/// A cube takes one channel of one picture, since a batch has too few groups to fill a GPU. So each pass is two
/// kernels: one adds up each channel, and the other reads those sums for its group.
pub(crate) fn group_norm(
    x: &Tensor<4>,
    [weight, bias]: &[Tensor<1>; 2],
    norm: GroupNorm,
) -> Option<Tensor<4>> {
    let (inputs, [Some(x), Some(weight), Some(bias)]) =
        Inputs::<Buffer, 3>::of_one_type([any(x), any(weight), any(bias)])?
    else {
        return None;
    };
    let GroupNorm { frames, channels, groups, pixels, epsilon, has_silu } = norm;
    let (rows, size, element) = (x.count() / pixels, x.vector_size(pixels), x.element());
    let groups = move || GroupsLaunch::new(rows, pixels, frames, channels, channels / groups, epsilon as f32);
    let pair = move |like: &Buffer| [(); 2].map(|()| like.empty([rows], DType::F32));
    let ([means, squares], out) = (pair(&x), x.empty_like());
    let (client, units) = (x.client().clone(), units(pixels / size));
    spreads::launch(&client, grid(rows), units, size, x.arg(), means.arg(), squares.arg(), groups(), element);
    normalise::launch(
        &client,
        grid(rows),
        units,
        size,
        x.arg(),
        weight.arg(),
        bias.arg(),
        means.arg(),
        squares.arg(),
        out.arg(),
        groups(),
        has_silu,
        element,
    );

    let wanted = inputs.wanted;
    Some(inputs.attach_pass(out, move |gradient| {
        let ([of_scales, of_shifts], of_x) = (pair(&x), x.empty_like());
        for is_summed in [false, true].into_iter().filter(|is_summed| !is_summed || wanted[0]) {
            group_back::launch(
                &client,
                grid(rows),
                units,
                size,
                x.arg(),
                weight.arg(),
                bias.arg(),
                means.arg(),
                squares.arg(),
                gradient.arg(),
                of_scales.arg(),
                of_shifts.arg(),
                of_x.arg(),
                groups(),
                has_silu,
                is_summed,
                element,
            );
        }
        let of_channels = |rows| sums::but_for(rows, [channels, 1], x.dtype());
        [Some(of_x), wanted[1].then(|| of_channels(&of_scales)), wanted[2].then(|| of_channels(&of_shifts))]
    }))
}

/// A row is one channel of one picture.
#[derive(CubeType, CubeLaunch)]
struct Groups {
    rows: usize,
    pixels: usize,
    frames: usize,
    channels: usize,
    /// The channels of a group.
    width: usize,
    epsilon: f32,
}

#[cube]
impl Groups {
    /// The rows that share their statistics.
    fn members(&self) -> usize {
        self.frames * self.width
    }

    /// One of them, in this cube's group.
    fn member(&self, index: usize) -> usize {
        let first_picture = CUBE_POS / (self.channels * self.frames) * self.frames;
        let first_channel = CUBE_POS % self.channels / self.width * self.width;
        (first_picture + index / self.width) * self.channels + first_channel + index % self.width
    }

    /// The group's mean, and one over its deviation.
    fn moments(&self, means: &[f32], squares: &[f32]) -> (f32, f32) {
        let count = f32::cast_from(self.members());
        let mut sum = 0.0f32;
        for index in range_stepped(UNIT_POS as usize, self.members(), CUBE_DIM as usize) {
            sum += means[self.member(index)];
        }
        let mean = total(sum) / count;
        let mut spread = 0.0f32;
        for index in range_stepped(UNIT_POS as usize, self.members(), CUBE_DIM as usize) {
            let offset = means[self.member(index)] - mean;
            spread += squares[self.member(index)] + offset * offset;
        }
        (mean, 1.0 / (total(spread) / count + self.epsilon).sqrt())
    }
}

#[cube]
fn sigmoid<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    Vector::new(1.0f32) / ((x * Vector::new(-1.0f32)).exp() + Vector::new(1.0f32))
}

#[cube(launch)]
fn spreads<E: Float, N: Size>(
    x: &[Vector<E, N>],
    means: &mut [f32],
    squares: &mut [f32],
    groups: &Groups,
    #[define(E)] _type: ElemType,
) {
    if CUBE_POS >= groups.rows {
        terminate!();
    }
    let (mean, variance) = row_moments(x, groups.pixels);
    if UNIT_POS == 0 {
        means[CUBE_POS] = mean;
        squares[CUBE_POS] = variance;
    }
}

#[cube(launch)]
fn normalise<E: Float, N: Size>(
    x: &[Vector<E, N>],
    weight: &[E],
    bias: &[E],
    means: &[f32],
    squares: &[f32],
    out: &mut [Vector<E, N>],
    groups: &Groups,
    #[comptime] has_silu: bool,
    #[define(E)] _type: ElemType,
) {
    if CUBE_POS >= groups.rows {
        terminate!();
    }
    let (mean, scale) = groups.moments(means, squares);
    let (length, channel) = (groups.pixels / N::value(), CUBE_POS % groups.channels);
    let (weight, bias) =
        (Vector::<f32, N>::cast_from(weight[channel]), Vector::<f32, N>::cast_from(bias[channel]));
    for index in
        range_stepped(CUBE_POS * length + UNIT_POS as usize, (CUBE_POS + 1) * length, CUBE_DIM as usize)
    {
        let mut value = standardised(x[index], mean, scale) * weight + bias;
        if has_silu {
            value *= sigmoid(value);
        }
        out[index] = Vector::cast_from(value);
    }
}

/// First it adds up each row's gradients of the weight and the bias. Once that `is_summed`, it gives that of `x`.
#[cube(launch)]
fn group_back<E: Float, N: Size>(
    x: &[Vector<E, N>],
    weights: &[E],
    biases: &[E],
    means: &[f32],
    squares: &[f32],
    gradient: &[Vector<E, N>],
    of_scales: &mut [f32],
    of_shifts: &mut [f32],
    of_x: &mut [Vector<E, N>],
    groups: &Groups,
    #[comptime] has_silu: bool,
    #[comptime] is_summed: bool,
    #[define(E)] _type: ElemType,
) {
    if CUBE_POS >= groups.rows {
        terminate!();
    }
    let (mean, scale) = groups.moments(means, squares);
    let (length, channel) = (groups.pixels / N::value(), CUBE_POS % groups.channels);
    let (weight, bias) =
        (Vector::<f32, N>::cast_from(weights[channel]), Vector::<f32, N>::cast_from(biases[channel]));
    let mut slope = 0.0f32;
    let mut level = 0.0f32;
    if is_summed {
        for index in range_stepped(UNIT_POS as usize, groups.members(), CUBE_DIM as usize) {
            let row = groups.member(index);
            slope += of_scales[row] * f32::cast_from(weights[row % groups.channels]);
            level += of_shifts[row] * f32::cast_from(weights[row % groups.channels]);
        }
        let count = f32::cast_from(groups.members() * groups.pixels);
        slope = total(slope) / count;
        level = total(level) / count;
    }
    for index in
        range_stepped(CUBE_POS * length + UNIT_POS as usize, (CUBE_POS + 1) * length, CUBE_DIM as usize)
    {
        let normed = standardised(x[index], mean, scale);
        let mut own = Vector::<f32, N>::cast_from(gradient[index]);
        if has_silu {
            let (value, one) = (normed * weight + bias, Vector::<f32, N>::new(1.0f32));
            let share = sigmoid(value);
            own *= share * (one + value * (one - share));
        }
        if is_summed {
            of_x[index] = Vector::cast_from(centred(own * weight, normed, slope, level, scale));
        } else {
            slope += across(own * normed);
            level += across(own);
        }
    }
    if !is_summed {
        let (slope, level) = (total(slope), total(level));
        if UNIT_POS == 0 {
            of_scales[CUBE_POS] = slope;
            of_shifts[CUBE_POS] = level;
        }
    }
}
