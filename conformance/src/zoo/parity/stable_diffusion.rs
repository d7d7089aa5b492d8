//! How the Stable Diffusion cases compose their forward pass.

use gradzoo_models::{Prompt, StableDiffusion};

use super::compare::Comparison;
use super::inputs::Inputs;
use super::run::{self, Outputs};
use crate::zoo::ZooError;
use crate::zoo::case::Case;

pub(super) fn compare(case: &Case) -> Result<Vec<Comparison>, ZooError> {
    let inputs = Inputs::open(case)?;
    let model = StableDiffusion::load(&case.folder, &inputs.device)?;
    run::compare(case, &inputs, model, &|model| forward(model, &inputs))
}

fn forward(model: &StableDiffusion, inputs: &Inputs) -> Result<Outputs, ZooError> {
    let prompt = match inputs.has("input_ids") {
        true => Prompt::from(inputs.tokens("input_ids")?),
        false => Prompt::from(inputs.floats::<3>("encoder_hidden_states")?),
    };
    let context = model.encode(&prompt)?;
    let output =
        model.unet().forward(inputs.floats("sample")?, &inputs.timesteps("timestep")?, context.clone())?;
    Ok(Outputs::new(output).with("encoder_hidden_states", context))
}
