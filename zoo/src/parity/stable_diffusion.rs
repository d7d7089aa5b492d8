//! How the cases of Stable Diffusion and its kin compose their forward pass.

use burn::tensor::Device;
use gradzoo_families::{Diffusion, Family};
use gradzoo_models::{Context, Prompt, StableDiffusion};
use gradzoo_ops::Rng;

use super::compare::Comparison;
use super::inputs::Inputs;
use super::run;
use super::step::Outputs;
use crate::ZooError;
use crate::case::Case;

pub(super) fn compare(family: &Diffusion, case: &Case, device: &Device) -> Result<Vec<Comparison>, ZooError> {
    let inputs = Inputs::open(case, device)?;
    let model = family.load(&case.folder, &Rng::new(0), &inputs.device)?;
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
    let time_ids = if model.unet().config().time_ids() > 0 { inputs.time_ids()? } else { Vec::new() };
    let mut names = vec!["input_ids", "input_ids_2"];
    names.retain(|name| inputs.has(name));
    if !names.is_empty() {
        let tokens = names.into_iter().map(|name| inputs.tokens(name)).collect::<Result<_, _>>()?;
        return Ok(Prompt::new(tokens, time_ids));
    }
    let mut context = Context::from(inputs.floats::<3>("encoder_hidden_states")?);
    if !time_ids.is_empty() {
        context = context.with_added(inputs.floats("text_embeds")?, &time_ids);
    }
    Ok(context.into())
}
