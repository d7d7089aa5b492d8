//! Activations whose gradient is the same on every device.

use std::f64::consts::FRAC_1_SQRT_2;

use burn::tensor::{Tensor, activation};

use crate::{cast, devices, widened};

/// The exact GELU. On a GPU, Burn's own has the gradient of the tanh approximation, which is off by up to 1e-3.
pub fn gelu<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    if devices::is_cpu(&x.device()) {
        return activation::gelu(x);
    }
    let (dtype, x) = (x.dtype(), widened(x));
    cast(x.clone() * ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5, dtype)
}
