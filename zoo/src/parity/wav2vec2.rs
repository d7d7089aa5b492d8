//! The speech encoder's case.

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_models::Wav2Vec2;

use super::compare::Comparison;
use super::inputs::Inputs;
use super::run;
use super::step::Outputs;
use crate::ZooError;
use crate::case::Case;

/// Gives the encoder the name of its component.
#[derive(Module, Debug)]
struct Alone {
    wav2vec2: Wav2Vec2,
}

/// The output is what all layers return at as many steps as the case's `frames`, and `plain` the same at their own rate.
pub(super) fn compare(case: &Case, device: &Device) -> Result<Vec<Comparison>, ZooError> {
    let inputs = Inputs::open(case, device)?;
    let folder =
        case.folder.component("wav2vec2").ok_or_else(|| case.json.refuse("components", "`wav2vec2`"))?;
    let frames: u16 = case.json.require("frames", "a number of steps, below 65,536")?;
    let model = Alone { wav2vec2: Wav2Vec2::load(&folder, &inputs.device)? };
    run::compare(case, &inputs, model, &|Alone { wav2vec2 }| {
        let sound = inputs.floats("input_values")?;
        let resampled = wav2vec2.forward_resampled(sound.clone(), frames.into())?;
        Ok(Outputs::new(resampled).with("plain", wav2vec2.forward(sound)?))
    })
}
