//! What is refused because it would not fit.

use std::path::Path;

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_models::VaeConfig;
use gradzoo_ops::files::FileError;
use gradzoo_ops::{Precision, devices, params};

use crate::error::{refuse, within};
use crate::{PipelineError, Size};

/// The most parameters that configs may ask for. SDXL has 3.5 billion.
const MOST_PARAMETERS: f64 = 2e10;

/// Refuses a `size` whose latents are not whole, or do not about fit in memory.
///
/// `denoising` gives the values that are alive at once for a square latent of a given side.
pub(crate) fn check_size(
    option: &str,
    size: Size,
    vae: &VaeConfig,
    device: &Device,
    denoising: impl Fn(usize) -> f64,
) -> Result<Size, PipelineError> {
    let reduction = vae.reduction();
    for side in [size.width, size.height] {
        within(option, side, reduction..=Size::MOST)?;
        if !side.is_multiple_of(reduction) {
            return refuse(option, format!("a multiple of {reduction}"), side);
        }
    }
    let pixels = size.width * size.height;
    // The VAE takes one image at a time, and never while the UNet's activations are alive.
    let needed = 4.0 * denoising(pixels.isqrt() / reduction).max(vae.activations(pixels));
    let free = devices::memory(device);
    if needed > free {
        let expected = format!("a size and a batch that fit in {:.1} GB of free memory", free / 1e9);
        return refuse(option, expected, format!("{size}, which needs about {:.1} GB", needed / 1e9));
    }
    Ok(size)
}

pub(crate) fn check_weights(
    root: &Path,
    parameters: f64,
    precision: Precision,
    device: &Device,
) -> Result<(), FileError> {
    let (bytes, free) = (precision.dtype().size() as f64 * parameters, devices::memory(device));
    if parameters <= MOST_PARAMETERS && bytes <= free {
        return Ok(());
    }
    let expected = format!(
        "configs of at most {MOST_PARAMETERS} parameters, which fit in {:.1} GB of free memory",
        free / 1e9
    );
    Err(FileError::malformed(root, expected, format!("{parameters}, or {:.1} GB", bytes / 1e9)))
}

pub(crate) fn parameters(module: &impl Module) -> f64 {
    params::layout(module)
        .iter()
        .map(|param| param.shape.iter().map(|&size| size as f64).product::<f64>())
        .sum()
}
