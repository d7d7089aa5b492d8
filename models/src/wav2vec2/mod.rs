//! wav2vec2, the speech encoder whose features drive Hallo.

mod config;
mod encoder;
mod front;

use std::path::Path;

use burn::module::Module;
use burn::tensor::{Device, Tensor, TensorData};
use gradzoo_ops::Rng;
use gradzoo_ops::files::{FileError, write_json};
use serde_json::json;

use config::PREPROCESSOR;
pub use config::Wav2Vec2Config;
use encoder::Encoder;
use front::FrontEnd;

use crate::input::{ANY, check_shape};
use crate::layers::{Dense, Init, LayerNorm, take_rows};
use crate::weights::Format;
use crate::{InputError, Precision};

/// What only pretraining or speech recognition uses.
const HEADS: [&str; 5] = ["lm_head.", "masked_spec_embed", "project_hid.", "project_q.", "quantizer."];

const FORMAT: Format = Format {
    stems: ["model", "pytorch_model"],
    rename: |name| {
        let name = name.strip_prefix("wav2vec2.").unwrap_or(name);
        let is_head = HEADS.iter().any(|head| name.starts_with(head));
        let name = name.replace("parametrizations.weight.original0", "weight_g");
        (!is_head).then(|| name.replace("parametrizations.weight.original1", "weight_v"))
    },
};

/// transformers' `Wav2Vec2Model` of the base architecture, without dropout or masking.
///
/// ```
/// use burn::prelude::*;
/// use gradzoo_models::Wav2Vec2Config;
/// use gradzoo_ops::Rng;
///
/// let model = Wav2Vec2Config::tiny().init(&Rng::new(0), &Device::flex());
/// let second = Vec::from_iter((0..16_000).map(|sample| (sample as f32 / 9.0).sin()));
/// let sound = model.preprocess(&second, 0);
/// // One step for each of 25 frames, from three layers of four channels.
/// assert_eq!(model.forward_resampled(sound, 25)?.dims(), [1, 25, 3, 4]);
/// # Ok::<(), gradzoo_models::InputError>(())
/// ```
#[derive(Module, Debug)]
pub struct Wav2Vec2 {
    feature_extractor: FrontEnd,
    feature_projection: FeatureProjection,
    encoder: Encoder,
    #[module(skip)]
    config: Wav2Vec2Config,
}

#[derive(Module, Debug)]
struct FeatureProjection {
    layer_norm: LayerNorm,
    projection: Dense,
}

impl Wav2Vec2Config {
    /// Builds the model with random weights, which are not allocated until they are used.
    pub fn init(&self, rng: &Rng, device: &Device) -> Wav2Vec2 {
        let init = &mut Init::new(rng, "wav2vec2", device);
        let channels = self.convolutions[self.convolutions.len() - 1].channels;
        Wav2Vec2 {
            feature_extractor: FrontEnd::new(init, self),
            feature_projection: FeatureProjection {
                layer_norm: LayerNorm::new(init, channels).with_epsilon(self.epsilon),
                projection: Dense::new(init, channels, self.width),
            },
            encoder: Encoder::new(init, self),
            config: self.clone(),
        }
    }
}

impl Wav2Vec2 {
    /// Loads a transformers folder. Every tensor must fit, but for the heads of pretraining and of speech recognition.
    pub fn load(folder: &Path, device: &Device) -> Result<Self, FileError> {
        FORMAT.load(Wav2Vec2Config::from_folder(folder)?.init(&Rng::new(0), device), folder)
    }

    /// Writes such a folder.
    pub fn save(&self, folder: &Path, precision: Precision) -> Result<(), FileError> {
        FORMAT.save(self, &self.config.json.with("architectures", ["Wav2Vec2Model"]), folder, precision)?;
        let preprocessor = json!({
            "do_normalize": self.config.normalizes, "feature_size": 1, "padding_value": 0.0,
            "sampling_rate": Wav2Vec2Config::SAMPLE_RATE,
        });
        write_json(&folder.join(PREPROCESSOR), &preprocessor)
    }

    /// The architecture.
    pub fn config(&self) -> &Wav2Vec2Config {
        &self.config
    }

    /// `[1, samples + padding]`: the `samples` as its feature extractor normalises them, and then zeros.
    pub fn preprocess(&self, samples: &[f32], padding: usize) -> Tensor<2> {
        let (mut mean, mut deviation) = (0.0, 1.0);
        if self.config.normalizes {
            let (wide, count) = (samples.iter().map(|&sample| f64::from(sample)), samples.len() as f64);
            mean = wide.clone().sum::<f64>() / count;
            deviation = (wide.map(|sample| (sample - mean).powi(2)).sum::<f64>() / count + 1e-7).sqrt();
        }
        let mut values =
            Vec::from_iter(samples.iter().map(|&sample| ((f64::from(sample) - mean) / deviation) as f32));
        values.resize(samples.len() + padding, 0.0);
        let device = self.devices().into_iter().next().unwrap_or_default();
        Tensor::from_data(TensorData::new(values, [1, samples.len() + padding]), &device)
    }

    /// A [preprocessed](Self::preprocess) `sound` `[B, samples]` to what each layer returns, `[B, T, layers, D]`.
    ///
    /// The base model has 50 steps a second. Each depends on the whole sound, so pieces of it give other features.
    pub fn forward(&self, sound: Tensor<2>) -> Result<Tensor<4>, InputError> {
        Ok(self.encode(self.front_end(sound)?))
    }

    /// The same as Hallo has it, `[B, steps, layers, D]`: what the convolutions return is first resampled to `steps`.
    pub fn forward_resampled(&self, sound: Tensor<2>, steps: usize) -> Result<Tensor<4>, InputError> {
        check_shape("steps", [steps], [ANY])?;
        Ok(self.encode(resampled(self.front_end(sound)?, steps)))
    }

    /// `[B, samples]` to `[B, T, C]`.
    fn front_end(&self, sound: Tensor<2>) -> Result<Tensor<3>, InputError> {
        check_shape("input_values", sound.dims(), [ANY, ANY])?;
        let (samples, least) = (sound.dims()[1], self.config.shortest_sound());
        if samples < least {
            return Err(InputError::new("input_values", format!("at least {least} samples"), samples));
        }
        Ok(self.feature_extractor.forward(sound))
    }

    /// `[B, T, C]` to `[B, T, layers, D]`.
    fn encode(&self, x: Tensor<3>) -> Tensor<4> {
        let FeatureProjection { layer_norm, projection } = &self.feature_projection;
        self.encoder.forward(projection.forward(layer_norm.forward(x)))
    }
}

/// `[B, T, C]` to `[B, steps, C]`, linearly. The first and the last step stay where they are.
fn resampled(x: Tensor<3>, steps: usize) -> Tensor<3> {
    let last = x.dims()[1] - 1;
    let places = Vec::from_iter((0..steps).map(|step| (step * last) as f64 / (steps - 1).max(1) as f64));
    let shares = TensorData::new(Vec::from_iter(places.iter().map(|place| place.fract())), [steps, 1, 1]);
    let (shares, by_step) = (Tensor::<3>::from_data(shares, (&x.device(), x.dtype())), x.swap_dims(0, 1));
    let before = take_rows(by_step.clone(), places.iter().map(|place| place.floor() as usize));
    let after = take_rows(by_step, places.iter().map(|place| place.ceil() as usize));
    (before.clone() + (after - before) * shares).swap_dims(0, 1)
}
