//! Adapters as PEFT saves them.

use std::path::Path;

use burn::tensor::Device;
use gradzoo_ops::files::{FileError, JsonFile, TensorFile};
use serde_json::json;

use crate::adapter::{DOWN, UP};
use crate::attach::{Factors, Layer};

const PREFIX: &str = "base_model.model.";

#[derive(Debug)]
pub(crate) struct PeftFolder {
    rank: usize,
    alpha: f64,
    tensors: TensorFile,
}

impl PeftFolder {
    pub(crate) fn open(folder: &Path) -> Result<Self, FileError> {
        let config = JsonFile::open(&folder.join("adapter_config.json"))?;
        config.only("peft_type", &[json!("LORA")])?;
        config.only("bias", &[json!("none")])?;
        for key in ["use_dora", "use_rslora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out"] {
            config.only(key, &[json!(false)])?;
        }
        for key in ["rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens"] {
            config.only(key, &[json!({}), json!([])])?;
        }
        let rank = config.require::<std::num::NonZeroUsize>("r", "a positive whole number")?.get();
        let alpha = config.require("lora_alpha", "a number")?;
        let tensors = TensorFile::open(&folder.join("adapter_model.safetensors"))?;
        if tensors.names().next().is_none() {
            return Err(FileError::malformed(tensors.path(), "adapter tensors", "no tensors"));
        }
        Ok(Self { rank, alpha, tensors })
    }

    /// The factors of those `layers` that the file adapts. A tensor that is left over is an error.
    pub(crate) fn read(
        &self,
        layers: Vec<Layer>,
        device: &Device,
    ) -> Result<Vec<(Layer, Factors)>, FileError> {
        let adapted: Vec<_> =
            layers.into_iter().filter_map(|layer| Some((self.keys(&layer)?, layer))).collect();
        let expected: Vec<_> = adapted
            .iter()
            .flat_map(|(keys, layer)| keys.iter().zip(layer.factor_shapes(self.rank)))
            .collect();
        self.tensors.check(expected.iter().map(|(key, shape)| (key.as_str(), shape.as_slice())))?;
        let scale = self.alpha / self.rank as f64;
        let read = |([down, up], layer): ([String; 2], Layer)| {
            let (down, up) = (self.tensors.floats(&down, device)?, self.tensors.floats(&up, device)?);
            Ok((layer, Factors { down, up, scale }))
        };
        adapted.into_iter().map(read).collect()
    }

    /// The keys of a layer's two factors, if the file has either. transformers 5 leaves `text_model.` out.
    fn keys(&self, layer: &Layer) -> Option<[String; 2]> {
        [Some(layer.path.as_str()), layer.path.strip_prefix("text_model.")]
            .into_iter()
            .flatten()
            .map(|path| [DOWN, UP].map(|factor| format!("{PREFIX}{path}.{factor}")))
            .find(|keys| keys.iter().any(|key| self.tensors.shape(key).is_some()))
    }
}
