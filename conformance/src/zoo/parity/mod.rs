//! Comparing a model with what PyTorch computed for it.

mod compare;
mod inputs;
mod report;
mod run;
mod stable_diffusion;

use std::path::Path;

pub use report::Parity;

use super::ZooError;
use super::case::Case;

/// Runs the case in `folder` through the training step, and compares every tensor that it has an expectation for.
///
/// A difference is part of the result. An error means that the case could not be read or run.
pub fn parity(folder: &Path) -> Result<Parity, ZooError> {
    let case = Case::open(folder)?;
    let expected = "\"sd15\", \"sd21\" or \"sd15-lora\"";
    let comparisons = match case.json.require::<String>("family", expected)?.as_str() {
        "sd15" | "sd21" | "sd15-lora" => stable_diffusion::compare(&case)?,
        _ => return Err(case.json.refuse("family", expected).into()),
    };
    Ok(Parity::new(folder, comparisons))
}
