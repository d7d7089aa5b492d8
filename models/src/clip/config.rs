//! The text encoder's `config.json`.

use std::path::Path;

use gradzoo_ops::files::{FileError, JsonFile};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::settings::{Fraction, Layers, Width, preset};

const WITH_PROJECTION: &str = "CLIPTextModelWithProjection";

/// The architecture of a CLIP text encoder, as transformers describes it.
#[derive(Clone, Debug)]
pub struct ClipTextConfig {
    pub(crate) json: JsonFile,
    pub(super) vocabulary: usize,
    pub(super) positions: usize,
    pub(super) width: usize,
    pub(super) mlp_width: usize,
    pub(crate) layers: usize,
    pub(super) heads: usize,
    pub(super) quick_gelu: bool,
    pub(super) epsilon: f64,
    pub(crate) pooling: Option<Pooling>,
}

/// How an encoder with a projection makes one vector of a prompt.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pooling {
    pub(crate) width: usize,
    /// The id at whose first place the state is taken. Without one, it is the largest id of each prompt.
    pub(super) end_token: Option<usize>,
}

/// The arguments of transformers' `CLIPTextConfig` that may vary, with its defaults.
#[derive(Deserialize)]
struct Keys {
    #[serde(default = "Width::of::<49408>")]
    vocab_size: Width,
    #[serde(default = "Width::of::<77>")]
    max_position_embeddings: Width,
    hidden_size: Width,
    #[serde(default = "Width::of::<2048>")]
    intermediate_size: Width,
    #[serde(default = "Layers::of::<12>")]
    num_hidden_layers: Layers,
    #[serde(default = "Width::of::<8>")]
    num_attention_heads: Width,
    #[serde(default)]
    hidden_act: Activation,
    #[serde(default = "Fraction::epsilon")]
    layer_norm_eps: Fraction,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Activation {
    #[default]
    QuickGelu,
    Gelu,
}

/// Those that only an encoder with a projection uses.
#[derive(Deserialize)]
struct PoolingKeys {
    #[serde(default = "Width::of::<512>")]
    projection_dim: Width,
    eos_token_id: Option<usize>,
}

impl ClipTextConfig {
    /// Reads a `config.json`. A value that is not supported is refused by its key.
    pub fn from_file(path: &Path) -> Result<Self, FileError> {
        Self::parse(JsonFile::open(path)?)
    }

    /// CLIP ViT-L/14, the encoder of Stable Diffusion 1.5.
    pub fn vit_l() -> Self {
        Self::preset(json!({}))
    }

    /// The first 23 layers of OpenCLIP ViT-H/14, the encoder of Stable Diffusion 2.1.
    pub fn vit_h() -> Self {
        Self::preset(json!({
            "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 23, "num_attention_heads": 16,
            "hidden_act": "gelu",
        }))
    }

    /// OpenCLIP ViT-bigG/14 with its projection, the second encoder of SDXL.
    pub fn vit_big_g() -> Self {
        let config = Self::preset(json!({
            "hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20,
            "hidden_act": "gelu",
        }));
        config.with_projection(1280)
    }

    pub(crate) fn with_projection(self, width: usize) -> Self {
        let changes = json!({"architectures": [WITH_PROJECTION], "projection_dim": width});
        preset(self.json.keys().clone().into(), changes, Self::parse)
    }

    pub(crate) fn tiny(width: usize, heads: usize, layers: usize, activation: &str) -> Self {
        Self::preset(json!({
            "vocab_size": 100, "max_position_embeddings": 7, "hidden_size": width, "intermediate_size": 2 * width,
            "num_hidden_layers": layers, "num_attention_heads": heads, "hidden_act": activation,
        }))
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The most tokens that a prompt may have.
    pub fn positions(&self) -> usize {
        self.positions
    }

    /// The width of a token.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Roughly how many values one prompt's forward pass keeps for the backward pass.
    pub fn activations(&self) -> f64 {
        (self.layers * self.positions) as f64 * (10 * self.width + 2 * self.mlp_width) as f64
    }

    /// Its place in a pipeline: `text_encoder_2` if it has a projection, and otherwise `text_encoder`.
    pub fn component(&self) -> &'static str {
        if self.pooling.is_some() { "text_encoder_2" } else { "text_encoder" }
    }

    /// The name of its class in transformers.
    pub fn class(&self) -> &'static str {
        if self.pooling.is_some() { WITH_PROJECTION } else { "CLIPTextModel" }
    }

    /// The id that ends a prompt: the last of the vocabulary, unless an encoder with a projection names another.
    pub fn end_token(&self) -> usize {
        self.pooling.and_then(|pooling| pooling.end_token).unwrap_or(self.vocabulary - 1)
    }

    /// Refuses an encoder that has a projection where it should have none, or the other way round.
    pub(crate) fn expect_projection(&self, expected: bool) -> Result<(), FileError> {
        let class = if expected { WITH_PROJECTION } else { "CLIPTextModel" };
        if self.pooling.is_some() == expected {
            Ok(())
        } else {
            Err(self.json.refuse("architectures", json!([class])))
        }
    }

    fn preset(changes: Value) -> Self {
        let vit_l = json!({
            "architectures": ["CLIPTextModel"], "model_type": "clip_text_model", "vocab_size": 49408,
            "max_position_embeddings": 77, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
            "num_attention_heads": 12, "hidden_act": "quick_gelu", "eos_token_id": 2,
        });
        preset(vit_l, changes, Self::parse)
    }

    fn parse(json: JsonFile) -> Result<Self, FileError> {
        json.only_as_in(&json!({"model_type": "clip_text_model", "attention_dropout": 0}))?;
        json.only("architectures", &[json!(["CLIPTextModel"]), json!([WITH_PROJECTION]), Value::Null])?;
        let keys: Keys = json.parse()?;
        let (vocabulary, width, heads) = (keys.vocab_size.0, keys.hidden_size.0, keys.num_attention_heads.0);
        if width % heads != 0 {
            return Err(json.refuse("num_attention_heads", format!("a divisor of `hidden_size`, {width}")));
        }
        let projects = json.keys().get("architectures") == Some(&json!([WITH_PROJECTION]));
        Ok(Self {
            vocabulary,
            pooling: if projects { Some(Pooling::parse(&json, vocabulary)?) } else { None },
            positions: keys.max_position_embeddings.0,
            width,
            mlp_width: keys.intermediate_size.0,
            layers: keys.num_hidden_layers.0,
            heads,
            quick_gelu: keys.hidden_act == Activation::QuickGelu,
            epsilon: keys.layer_norm_eps.0,
            json,
        })
    }
}

impl Pooling {
    fn parse(json: &JsonFile, vocabulary: usize) -> Result<Self, FileError> {
        let keys: PoolingKeys = json.parse()?;
        let end_token = match keys.eos_token_id.unwrap_or(49407) {
            // The published configs say 2, which is an ordinary token. transformers takes it to mean the largest id.
            2 => None,
            id if id < vocabulary => Some(id),
            _ => return Err(json.refuse("eos_token_id", format!("2, or an id below {vocabulary}"))),
        };
        Ok(Self { width: keys.projection_dim.0, end_token })
    }
}
