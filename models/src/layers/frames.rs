//! Changes of layout between clips, frames, pixels and tokens.
//!
//! A video runs *folded*: frame `f` of clip `b` is row `b * F + f` of a batch of images.

use burn::tensor::ops::{InterpolateMode, InterpolateOptions};
use burn::tensor::{Int, Tensor, TensorData, module};
use gradzoo_ops::nn::transpose;

/// `[B, C, F, H, W]` to `[B * F, C, H, W]`.
pub(crate) fn fold(x: Tensor<5>) -> Tensor<4> {
    x.swap_dims(1, 2).flatten(0, 1)
}

/// `[B * F, C, H, W]` to `[B, C, F, H, W]`.
pub(crate) fn unfold(x: Tensor<4>, frames: usize) -> Tensor<5> {
    let [rows, channels, height, width] = x.dims();
    x.reshape([rows / frames, frames, channels, height, width]).swap_dims(1, 2)
}

/// `[B, C, H, W]` to `[B, H * W, C]`.
pub(crate) fn tokens(x: Tensor<4>) -> Tensor<3> {
    transpose(x.flatten(2, 3))
}

/// `[B, H * W, C]` to `[B, C, H, W]`.
pub(crate) fn pixels(x: Tensor<3>, height: usize, width: usize) -> Tensor<4> {
    let [batch, _, channels] = x.dims();
    transpose(x).reshape([batch, channels, height, width])
}

/// `[B * X, Y, C]` to `[B * Y, X, C]`: from a sequence for each frame to one for each pixel, or back.
pub(crate) fn regroup(x: Tensor<3>, rows_per_clip: usize) -> Tensor<3> {
    let [rows, length, channels] = x.dims();
    x.reshape([rows / rows_per_clip, rows_per_clip, length, channels]).swap_dims(1, 2).flatten(0, 1)
}

/// The given `N` rows of the first dimension, in that order: `[B, …]` to `[N, …]`.
pub(crate) fn take_rows<const D: usize>(x: Tensor<D>, rows: impl Iterator<Item = usize>) -> Tensor<D> {
    let rows: Vec<_> = rows.map(|row| row as i64).collect();
    let count = rows.len();
    let rows = Tensor::<1, Int>::from_data(TensorData::new(rows, [count]), &x.device());
    x.select(0, rows)
}

/// `[B, …]` to `[B * times, …]`, with the copies of a row side by side.
pub(crate) fn repeat_rows<const D: usize>(x: Tensor<D>, times: usize) -> Tensor<D> {
    let rows = x.dims()[0] * times;
    if times == 1 { x } else { take_rows(x, (0..rows).map(|row| row / times)) }
}

/// Doubles every pixel, then drops the last row or column where the wanted size is odd.
pub(crate) fn enlarge(x: Tensor<4>, height: usize, width: usize) -> Tensor<4> {
    let doubled = [x.dims()[2] * 2, x.dims()[3] * 2];
    let x =
        module::interpolate(x, InterpolateOptions::new(InterpolateMode::Nearest).with_output_size(doubled));
    if doubled == [height, width] { x } else { x.narrow(2, 0, height).narrow(3, 0, width) }
}
