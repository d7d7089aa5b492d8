//! DoRA: each row of the adapted weight is scaled to a length that is a parameter of its own, its magnitude.

use burn::tensor::Tensor;
use gradzoo_ops::{AnyTensor, nn, widened};

use crate::factors::{Factors, Layer};

/// What each row is multiplied by, in f32 at least. A row of zeros, as in a layer that starts at zero, has a gain of 1.
pub(crate) fn gains<const D: usize>(magnitude: Tensor<D>, lengths: Tensor<D>) -> Tensor<D> {
    const NEGLIGIBLE: f64 = 1e-12;
    (widened(magnitude) + NEGLIGIBLE) / (widened(lengths) + NEGLIGIBLE)
}

/// The lengths of `weight` `[out, …]` in the `shape` of a magnitude: `[out, 1…]`, or `[1, in, 1…]` for its columns.
///
/// They are without autodiff, since the method takes them for constants.
pub(crate) fn lengths(weight: &AnyTensor, shape: &[usize]) -> AnyTensor {
    let whole = weight.shape();
    let blocks = weight.without_autodiff().reshape(&[whole[0], whole[1], whole[2..].iter().product()]);
    let squares = widened(blocks.into_ranked::<3>()).square().sum_dim(2);
    let sums = squares.sum_dim(if is_by_column(shape) { 0 } else { 1 });
    AnyTensor::from(sums.sqrt()).reshape(shape)
}

/// Whether a magnitude of this shape has a length for each input, as in early files of LyCORIS.
pub(crate) fn is_by_column(shape: &[usize]) -> bool {
    shape[1] > 1
}

impl Factors {
    /// Adds the magnitude with which they do to the `weight` of this `layer` what they did without.
    pub(crate) fn with_magnitude(self, layer: &Layer, weight: &AnyTensor) -> Self {
        let magnitude = lengths(&self.added_to(layer, weight), &layer.magnitude_shape());
        Self { magnitude: Some(magnitude), ..self }
    }

    /// Factors that move the `weight` of this `layer` by `strength` times as much.
    pub(crate) fn at_strength(mut self, strength: f64, layer: &Layer, weight: &AnyTensor) -> Self {
        let Some(magnitude) = self.magnitude.clone().filter(|_| strength != 1.0) else {
            return Self { scale: self.scale * strength, ..self };
        };
        // W + t (f (W + P) - W) is g (W + t f P / g), where g = 1 - t + t f.
        let shape = magnitude.shape();
        let own = gains(magnitude.flatten(), lengths(&self.added_to(layer, weight), &shape).flatten());
        let gain = own.clone() * strength + (1.0 - strength);
        let share = own * strength / gain.clone();
        if is_by_column(&shape) {
            self.down = scaled(&self.down, share.reshape([1, shape[1], 1]));
        } else {
            self.up = scaled(&self.up, share.reshape([shape[0], 1, 1]));
        }
        let magnitude = gain * lengths(&self.added_to(layer, weight), &shape).flatten();
        Self { magnitude: Some(AnyTensor::from(magnitude).reshape(&shape)), ..self }
    }

    /// The weight with their product, `[out, in, kernel…]`.
    fn added_to(&self, layer: &Layer, weight: &AnyTensor) -> AnyTensor {
        let weight = layer.matrix(weight).unwrap_or_else(|| weight.without_autodiff());
        let product = nn::matmul(as_matrix(&self.up) * self.scale, as_matrix(&self.down));
        AnyTensor::from(as_matrix(&weight) + product).reshape(&layer.shape)
    }
}

/// `[rows, …]` to `[rows, columns]`, in f32 at least and without autodiff.
pub(crate) fn as_matrix(tensor: &AnyTensor) -> Tensor<2> {
    let shape = tensor.shape();
    widened(tensor.without_autodiff().reshape(&[shape[0], shape[1..].iter().product()]).into_ranked())
}

/// `factor` times `shares`, which lie along one of its first two dimensions.
fn scaled(factor: &AnyTensor, shares: Tensor<3>) -> AnyTensor {
    let shape = factor.shape();
    let blocks = as_matrix(factor).reshape([shape[0], shape[1], shape[2..].iter().product()]);
    AnyTensor::from(blocks * shares).reshape(&shape)
}
