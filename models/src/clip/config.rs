//! The text encoder's `config.json`.

use std::path::Path;

use gradzoo_ops::files::{FileError, JsonFile};
use serde_json::{Value, json};

use crate::settings::{MAX_LAYERS, MAX_WIDTH, count, fraction, preset};

const WITH_PROJECTION: &str = "CLIPTextModelWithProjection";

/// The architecture of a CLIP text encoder, as transformers describes it.
#[derive(Clone, Debug)]
pub struct ClipTextConfig {
    pub(crate) json: JsonFile,
    pub(super) vocabulary: usize,
    pub(super) positions: usize,
    pub(super) width: usize,
    pub(super) mlp_width: usize,
    pub(super) layers: usize,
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
        json.only("model_type", &[json!("clip_text_model")])?;
        json.only("architectures", &[json!(["CLIPTextModel"]), json!([WITH_PROJECTION])])?;
        json.only("hidden_act", &[json!("quick_gelu"), json!("gelu")])?;
        json.only("attention_dropout", &[json!(0)])?;
        let width = count(&json, "hidden_size", None, MAX_WIDTH)?;
        let heads = count(&json, "num_attention_heads", Some(8), MAX_WIDTH)?;
        if width % heads != 0 {
            return Err(json.refuse("num_attention_heads", format!("a divisor of `hidden_size`, {width}")));
        }
        let vocabulary = count(&json, "vocab_size", Some(49408), MAX_WIDTH)?;
        let projects = json.keys().get("architectures") == Some(&json!([WITH_PROJECTION]));
        Ok(Self {
            vocabulary,
            pooling: projects.then(|| Pooling::parse(&json, vocabulary)).transpose()?,
            positions: count(&json, "max_position_embeddings", Some(77), MAX_WIDTH)?,
            width,
            mlp_width: count(&json, "intermediate_size", Some(2048), MAX_WIDTH)?,
            layers: count(&json, "num_hidden_layers", Some(12), MAX_LAYERS)?,
            heads,
            quick_gelu: json.get::<String>("hidden_act", "a name")?.is_none_or(|name| name == "quick_gelu"),
            epsilon: fraction(&json, "layer_norm_eps", 1e-5)?,
            json,
        })
    }
}

impl Pooling {
    fn parse(json: &JsonFile, vocabulary: usize) -> Result<Self, FileError> {
        let expected = format!("2, or an id below {vocabulary}");
        let end_token = match json.get("eos_token_id", &expected)?.unwrap_or(49407) {
            // The published configs say 2, which is an ordinary token. transformers takes it to mean the largest id.
            2 => None,
            id if id < vocabulary => Some(id),
            _ => return Err(json.refuse("eos_token_id", expected)),
        };
        Ok(Self { width: count(json, "projection_dim", Some(512), MAX_WIDTH)?, end_token })
    }
}
