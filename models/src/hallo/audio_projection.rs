//! From audio features to the tokens that the audio modules attend to.

use std::path::Path;

use burn::module::Module;
use burn::tensor::activation::relu;
use burn::tensor::{Device, Tensor};
use gradzoo_checkpointing::Block;
use gradzoo_ops::Rng;
use gradzoo_ops::files::{FileError, JsonFile};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::InputError;
use crate::input::{ANY, check_shape};
use crate::layers::{Dense, Init, LayerNorm};
use crate::settings::{Count, Width, preset};
use crate::weights::{CONFIG, Format};

/// The sizes of an [`AudioProjection`], under the names of the original's arguments.
#[derive(Clone, Debug)]
pub struct AudioProjectionConfig {
    pub(super) json: JsonFile,
    /// One frame's features: audio steps, layers of the speech encoder, channels.
    pub(super) window: [usize; 3],
    hidden_width: usize,
    pub(super) tokens: usize,
    pub(super) width: usize,
}

/// Hallo's `audioproj`: turns each frame's window of wav2vec2 features into tokens.
///
/// ```
/// use burn::prelude::*;
/// use gradzoo_models::AudioProjectionConfig;
/// use gradzoo_ops::Rng;
///
/// let (device, mut rng) = (Device::flex(), Rng::new(0));
/// let projection = AudioProjectionConfig::hallo().init(&rng, &device);
/// // One clip of 14 frames, each with 5 audio steps from 12 layers of 768 channels.
/// let features = rng.normal(&[1, 14, 5, 12, 768], 1.0, &device).into_ranked();
/// assert_eq!(projection.forward(features)?.dims(), [1, 14, 32, 768]);
/// # Ok::<(), gradzoo_models::InputError>(())
/// ```
#[derive(Module, Debug)]
pub struct AudioProjection {
    proj1: Block<Dense>,
    proj2: Block<Dense>,
    proj3: Block<Dense>,
    norm: LayerNorm,
    #[module(skip)]
    config: AudioProjectionConfig,
}

#[derive(Deserialize)]
struct Keys {
    /// This and `blocks` are bounded more tightly, since they are multiplied with `channels`.
    seq_len: Count<1024>,
    blocks: Count<1024>,
    channels: Width,
    intermediate_dim: Width,
    context_tokens: Width,
    output_dim: Width,
}

impl AudioProjectionConfig {
    /// Reads a `config.json` with `seq_len`, `blocks`, `channels`, `intermediate_dim`, `output_dim` and
    /// `context_tokens`.
    pub fn from_file(path: &Path) -> Result<Self, FileError> {
        Self::parse(JsonFile::open(path)?)
    }

    /// The published sizes.
    pub fn hallo() -> Self {
        Self::preset(json!({}))
    }

    pub(super) fn preset(changes: Value) -> Self {
        let published = json!({
            "_class_name": "AudioProjModel", "seq_len": 5, "blocks": 12, "channels": 768, "intermediate_dim": 512,
            "output_dim": 768, "context_tokens": 32,
        });
        preset(published, changes, Self::parse)
    }

    /// Builds the projection with random weights, which are not allocated until they are used.
    pub fn init(&self, rng: &Rng, device: &Device) -> AudioProjection {
        let init = &mut Init::new(rng, "audio projection", device);
        AudioProjection {
            proj1: Block::probe(Dense::new(init, self.window.iter().product(), self.hidden_width)),
            proj2: Block::probe(Dense::new(init, self.hidden_width, self.hidden_width)),
            proj3: Block::probe(Dense::new(init, self.hidden_width, self.tokens * self.width)),
            norm: LayerNorm::new(init, self.width),
            config: self.clone(),
        }
    }

    fn parse(json: JsonFile) -> Result<Self, FileError> {
        json.only("_class_name", &[json!("AudioProjModel")])?;
        let keys: Keys = json.parse()?;
        Ok(Self {
            window: [keys.seq_len.0, keys.blocks.0, keys.channels.0],
            hidden_width: keys.intermediate_dim.0,
            tokens: keys.context_tokens.0,
            width: keys.output_dim.0,
            json,
        })
    }
}

impl AudioProjection {
    /// Loads a folder that has `config.json` and `diffusion_pytorch_model.safetensors`. Every tensor must fit.
    pub fn load(folder: &Path, device: &Device) -> Result<Self, FileError> {
        let config = AudioProjectionConfig::from_file(&folder.join(CONFIG))?;
        Format::DIFFUSERS.load(config.init(&Rng::new(0), device), folder)
    }

    /// `[B, F, seq_len, blocks, channels]` to `[B, F, context_tokens, output_dim]`.
    pub fn forward(&self, audio_emb: Tensor<5>) -> Result<Tensor<4>, InputError> {
        let [steps, layers, channels] = self.config.window;
        check_shape("audio_emb", audio_emb.dims(), [ANY, ANY, steps, layers, channels])?;
        Ok(self.project(audio_emb))
    }

    /// `[B, F, seq_len, blocks, channels]`, a shape that has been checked, to `[B, F, context_tokens, output_dim]`.
    pub(super) fn project(&self, audio_emb: Tensor<5>) -> Tensor<4> {
        let [batch, frames, ..] = audio_emb.dims();
        let x = audio_emb.reshape([batch * frames, self.config.window.iter().product()]);
        let x = relu(self.proj1.call(x, Dense::forward));
        let x = self.proj3.call(relu(self.proj2.call(x, Dense::forward)), Dense::forward);
        self.norm.forward(x.reshape([batch, frames, self.config.tokens, self.config.width]))
    }
}
