//! The autoencoder's case, which has no backward pass.

use burn::tensor::Device;
use gradzoo_models::Vae;
use gradzoo_ops::AnyTensor;

use super::compare::{Comparison, Expected};
use super::inputs::Inputs;
use super::run::traced;
use crate::ZooError;
use crate::case::Case;

pub(super) fn compare(case: &Case, device: &Device) -> Result<Vec<Comparison>, ZooError> {
    let inputs = Inputs::open(case, device)?;
    let (vae, traces) = traced(Vae::load(&case.folder, &inputs.device)?, "vae.");
    let (mean, log_variance) = vae.encode(inputs.floats("image")?)?;
    let outputs = [mean, log_variance, vae.decode(inputs.floats("latent")?)?].map(AnyTensor::from);
    let names = ["output.mean", "output.logvar", "output.decoded"];
    let values = Vec::from_iter(traces().into_iter().chain(names.map(String::from).into_iter().zip(outputs)));
    Ok(Expected::open(&case.root.join("expected.safetensors"))?.values(&values, &names)?)
}
