//! Comparing a model with what PyTorch computed for it.

mod adamw;
mod compare;
mod hallo;
mod inputs;
mod report;
mod run;
mod stable_diffusion;
mod step;
mod vae;
mod wav2vec2;

use std::path::Path;

use burn::tensor::Device;
use gradzoo_families::AnyFamily;
use gradzoo_ops::devices;

pub use report::Parity;

use super::ZooError;
use super::case::Case;

/// Runs the case in `folder` through the training step, and compares every tensor that it has an expectation for.
///
/// A difference is part of the result. An error means that the case could not be read or run. It runs on the
/// CPU, or on [what `GRADZOO_DEVICE` names](devices::from_env).
pub fn parity(folder: &Path) -> Result<Parity, ZooError> {
    parity_on(folder, &devices::from_env()?[0])
}

/// Like [`parity`], on this device.
pub fn parity_on(folder: &Path, device: &Device) -> Result<Parity, ZooError> {
    let case = Case::open(folder)?;
    let expected = format!("one of {}, hallo-audio, vae, wav2vec2", AnyFamily::names());
    let name = case.json.require::<String>("family", &expected)?;
    // A case with adapters may say so after its family's name.
    let comparisons = match AnyFamily::named(name.strip_suffix("-lora").unwrap_or(&name)) {
        Some(AnyFamily::Diffusion(family)) => stable_diffusion::compare(family, &case, device)?,
        Some(AnyFamily::Hallo(family)) => hallo::compare(family, &case, device)?,
        None if name == "vae" => vae::compare(&case, device)?,
        None if name == "wav2vec2" => wav2vec2::compare(&case, device)?,
        None if name == "hallo-audio" => hallo::compare_audio(&case, device)?,
        None => return Err(case.json.refuse("family", expected).into()),
    };
    Ok(Parity::new(folder, devices::describe(device), comparisons))
}
