//! The two configs in a folder of wav2vec2.

use std::path::Path;

use gradzoo_ops::files::{FileError, JsonFile};
use serde::Deserialize;
use serde_json::json;

use crate::settings::{Count, Fraction, Layers, MAX_LAYERS, Width, Widths, preset};
use crate::weights::CONFIG;

pub(super) const PREPROCESSOR: &str = "preprocessor_config.json";

/// The architecture of a [`Wav2Vec2`](super::Wav2Vec2).
#[derive(Clone, Debug)]
pub struct Wav2Vec2Config {
    pub(super) json: JsonFile,
    pub(super) convolutions: Vec<Convolution>,
    pub(super) has_conv_bias: bool,
    pub(super) width: usize,
    pub(super) mlp_width: usize,
    pub(super) heads: usize,
    pub(super) layers: usize,
    pub(super) position_kernel: usize,
    pub(super) position_groups: usize,
    pub(super) epsilon: f64,
    /// Whether a sound is brought to a mean of 0 and a variance of 1 first.
    pub(super) normalizes: bool,
}

/// One layer of the front end.
#[derive(Clone, Copy, Debug)]
pub(super) struct Convolution {
    pub(super) channels: usize,
    pub(super) kernel: usize,
    pub(super) stride: usize,
}

/// With transformers' defaults, which are the base model's.
#[derive(Deserialize)]
#[serde(default)]
struct Keys {
    conv_dim: Widths<MAX_LAYERS>,
    conv_kernel: Vec<Count<1024>>,
    conv_stride: Vec<Count<1024>>,
    conv_bias: bool,
    hidden_size: Width,
    intermediate_size: Width,
    num_attention_heads: Width,
    num_hidden_layers: Layers,
    num_conv_pos_embeddings: Count<1024>,
    num_conv_pos_embedding_groups: Width,
    layer_norm_eps: Fraction,
}

impl Default for Keys {
    fn default() -> Self {
        Self {
            conv_dim: Widths(vec![512; 7]),
            conv_kernel: [10, 3, 3, 3, 3, 2, 2].map(Count).into(),
            conv_stride: [5, 2, 2, 2, 2, 2, 2].map(Count).into(),
            conv_bias: false,
            hidden_size: Count(768),
            intermediate_size: Count(3072),
            num_attention_heads: Count(12),
            num_hidden_layers: Count(12),
            num_conv_pos_embeddings: Count(128),
            num_conv_pos_embedding_groups: Count(16),
            layer_norm_eps: Fraction::epsilon(),
        }
    }
}

impl Wav2Vec2Config {
    /// The samples in a second of the sound that it takes.
    pub const SAMPLE_RATE: usize = 16_000;

    /// Reads `config.json`, and `preprocessor_config.json` if the folder has that.
    pub fn from_folder(folder: &Path) -> Result<Self, FileError> {
        let mut config = Self::parse(JsonFile::open(&folder.join(CONFIG))?)?;
        if folder.join(PREPROCESSOR).exists() {
            let json = JsonFile::open(&folder.join(PREPROCESSOR))?;
            json.only_as_in(&json!({"sampling_rate": Self::SAMPLE_RATE, "feature_size": 1}))?;
            config.normalizes = json.get("do_normalize", "true or false")?.unwrap_or(true);
        }
        Ok(config)
    }

    /// That of `facebook/wav2vec2-base-960h`.
    pub fn base() -> Self {
        preset(json!({"model_type": "wav2vec2"}), json!({}), Self::parse)
    }

    /// Its structure with a few channels. It fits [the tiny Hallo](crate::HalloConfig::tiny).
    pub fn tiny() -> Self {
        let changes = json!({
            "conv_dim": [6, 5, 7], "conv_kernel": [16, 9, 6], "conv_stride": [8, 8, 5], "hidden_size": 4,
            "intermediate_size": 10, "num_attention_heads": 2, "num_hidden_layers": 3,
            "num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 2,
        });
        preset(json!({"model_type": "wav2vec2"}), changes, Self::parse)
    }

    /// The number of its transformer layers, and their width.
    pub fn features(&self) -> [usize; 2] {
        [self.layers, self.width]
    }

    /// All that decides its features beside the weights, as a text that does not depend on where its files are.
    pub fn describe(&self) -> String {
        let strides = Vec::from_iter(self.convolutions.iter().map(|layer| layer.stride));
        format!("{strides:?} {} {} {}", self.heads, self.epsilon, self.normalizes)
    }

    /// The fewest samples that give a step.
    pub fn shortest_sound(&self) -> usize {
        let before = |steps: usize, layer: &Convolution| {
            (steps - 1).saturating_mul(layer.stride).saturating_add(layer.kernel)
        };
        self.convolutions.iter().rev().fold(1, before)
    }

    /// Roughly how many values are alive at once, without a graph, for a sound of this many `samples`.
    pub fn activations(&self, samples: usize) -> f64 {
        let (mut steps, mut widest) = (samples as f64, 0.0);
        for layer in &self.convolutions {
            steps /= layer.stride as f64;
            widest = f64::max(widest, steps * layer.channels as f64);
        }
        3.0 * widest + steps * (2 * self.layers * self.width + 2 * self.mlp_width) as f64
    }

    fn parse(json: JsonFile) -> Result<Self, FileError> {
        json.only_as_in(&json!({
            "model_type": "wav2vec2", "feat_extract_norm": "group", "do_stable_layer_norm": false,
            "feat_extract_activation": "gelu", "hidden_act": "gelu", "add_adapter": false, "adapter_attn_dim": null,
        }))?;
        let keys: Keys = json.parse()?;
        let (channels, width) = (&keys.conv_dim.0, keys.hidden_size.0);
        for (key, sizes) in [("conv_kernel", &keys.conv_kernel), ("conv_stride", &keys.conv_stride)] {
            if sizes.len() != channels.len() {
                return Err(
                    json.refuse(key, format!("one size for each of the {} in `conv_dim`", channels.len()))
                );
            }
        }
        let (heads, position_groups) = (keys.num_attention_heads.0, keys.num_conv_pos_embedding_groups.0);
        for (key, parts) in
            [("num_attention_heads", heads), ("num_conv_pos_embedding_groups", position_groups)]
        {
            if !width.is_multiple_of(parts) {
                return Err(json.refuse(key, format!("a divisor of `hidden_size`, {width}")));
            }
        }
        let convolution = |(index, &channels): (usize, &usize)| Convolution {
            channels,
            kernel: keys.conv_kernel[index].0,
            stride: keys.conv_stride[index].0,
        };
        Ok(Self {
            convolutions: channels.iter().enumerate().map(convolution).collect(),
            has_conv_bias: keys.conv_bias,
            width,
            mlp_width: keys.intermediate_size.0,
            heads,
            layers: keys.num_hidden_layers.0,
            position_kernel: keys.num_conv_pos_embeddings.0,
            position_groups,
            epsilon: keys.layer_norm_eps.0,
            normalizes: true,
            json,
        })
    }
}
