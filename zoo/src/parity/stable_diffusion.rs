//! How the cases of Stable Diffusion, SDXL and Tune-A-Video compose their forward pass.

use burn::tensor::Device;
use gradzoo_models::{Context, Prompt, StableDiffusion};

use super::compare::Comparison;
use super::inputs::Inputs;
use super::run::{self, Outputs};
use crate::ZooError;
use crate::case::Case;

pub(super) fn compare(case: &Case, device: &Device) -> Result<Vec<Comparison>, ZooError> {
    let inputs = Inputs::open(case, device)?;
    let model = StableDiffusion::load(&case.folder, &inputs.device)?;
    run::compare(case, &inputs, model, &|model| forward(model, &inputs))
}

pub(super) fn forward(model: &StableDiffusion, inputs: &Inputs) -> Result<Outputs, ZooError> {
    let (unet, timesteps) = (model.unet(), inputs.timesteps("timestep")?);
    let context = model.encode(&prompt(model, inputs)?)?;
    let outputs = if unet.config().is_inflated() {
        Outputs::new(unet.forward_video(inputs.floats("sample")?, &timesteps, context.clone())?)
    } else {
        Outputs::new(unet.forward(inputs.floats("sample")?, &timesteps, context.clone())?)
    };
    let outputs = outputs.with("encoder_hidden_states", context.states().clone());
    let Some(text_embeds) = context.text_embeds() else {
        return Ok(outputs);
    };
    // The original runs all of the first encoder and throws the end away, so the case has traces of it.
    if let Some(encoder) = model.text_encoder() {
        encoder.forward(&inputs.tokens("input_ids")?)?;
    }
    Ok(outputs.with("text_embeds", text_embeds.clone()))
}

fn prompt(model: &StableDiffusion, inputs: &Inputs) -> Result<Prompt, ZooError> {
    let states = || inputs.floats::<3>("encoder_hidden_states").map(Context::from);
    Ok(match (inputs.has("input_ids"), model.unet().config().pooled_width().is_some()) {
        (true, false) => inputs.tokens("input_ids")?.into(),
        (true, true) => {
            Prompt::sdxl(inputs.tokens("input_ids")?, inputs.tokens("input_ids_2")?, &inputs.time_ids()?)
        }
        (false, false) => states()?.into(),
        (false, true) => states()?.with_added(inputs.floats("text_embeds")?, &inputs.time_ids()?).into(),
    })
}
