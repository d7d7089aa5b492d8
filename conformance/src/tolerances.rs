//! What rounding may do on a device and in a float type. `docs/devices.md` has the measurements.

use burn::tensor::{DType, Device};
use gradzoo_ops::devices;

/// All are relative, and for tensors in the L2 norm.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tolerances {
    /// Between a tensor's gradient in the step and in the reference.
    pub(crate) gradient: f64,
    /// Between two forward passes over the same numbers, one of which may keep no graph.
    pub(crate) forward: f64,
    /// Between two runs of the very same operations. A GPU adds in no fixed order.
    pub(crate) repeat: f64,
    /// A gradient below this share of the global norm may be rounding noise. Small real ones reach down there too.
    pub(crate) noise_share: f64,
    /// Scaling the loss changes every rounding. Noise then changes by over 0.4, and a real gradient by less than this.
    pub(crate) noise_change: f64,
}

impl Tolerances {
    /// Splitting a batch alone costs a gradient up to 6e-5, and scaling the loss 4e-5.
    pub(crate) const CPU: Self =
        Self { gradient: 1e-3, forward: 1e-5, repeat: 0.0, noise_share: 1e-6, noise_change: 0.01 };
    const GPU: Self = Self { repeat: 1e-6, ..Self::CPU };
    const TF32: Self =
        Self { gradient: 3e-2, forward: 2e-3, noise_share: 1e-5, noise_change: 0.1, ..Self::GPU };

    /// A slice whose elements are below this share of the gradient's largest is not reached.
    pub(crate) fn slice_share(&self) -> f64 {
        10.0 * self.noise_share
    }

    pub(crate) fn of(device: &Device, dtype: DType, meets_tf32: bool) -> Self {
        match dtype {
            _ if devices::is_cpu(device) => Self::CPU,
            // A fused kernel rounds at other places than its parts do.
            DType::F16 | DType::BF16 => Self { forward: 2e-2, ..Self::GPU },
            DType::F32 if meets_tf32 => Self::TF32,
            _ => Self::GPU,
        }
    }
}
