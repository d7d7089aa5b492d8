//! The autoencoder's `config.json`.

use std::path::Path;

use gradzoo_ops::files::{FileError, JsonFile};
use serde_json::{Value, json};

use crate::ModelFolder;
use crate::settings::{MAX_LAYERS, MAX_WIDTH, count, per_level, preset};
use crate::weights::CONFIG;

const MAX_LEVELS: usize = 8;

/// The architecture of diffusers' `AutoencoderKL`.
#[derive(Clone, Debug)]
pub struct VaeConfig {
    pub(super) json: JsonFile,
    pub(super) widths: Vec<usize>,
    pub(super) layers: usize,
    pub(super) groups: usize,
    pub(super) latent_channels: usize,
    scaling_factor: f64,
}

impl VaeConfig {
    /// Reads a `config.json`. A value that is not supported is refused by its key.
    pub fn from_file(path: &Path) -> Result<Self, FileError> {
        Self::parse(JsonFile::open(path)?)
    }

    /// That of the component `vae`, or of a single-file checkpoint.
    pub fn from_folder(folder: &ModelFolder) -> Result<Self, FileError> {
        match folder.bare_file("vae") {
            Some(file) => {
                Ok(if file.config()?.unet().pooled_width().is_some() { Self::sdxl() } else { Self::sd() })
            }
            None => Self::from_file(&folder.required("vae")?.join(CONFIG)),
        }
    }

    /// That of Stable Diffusion 1 and 2.
    pub fn sd() -> Self {
        Self::preset(json!({}))
    }

    /// SDXL's, which differs only in its scaling factor.
    pub fn sdxl() -> Self {
        Self::preset(json!({"scaling_factor": 0.13025, "sample_size": 1024}))
    }

    /// Its keys, as its file has them.
    pub fn keys(&self) -> &serde_json::Map<String, Value> {
        self.json.keys()
    }

    /// What a latent is multiplied by for the UNet, to give it a deviation near 1.
    pub fn scaling_factor(&self) -> f64 {
        self.scaling_factor
    }

    /// How many pixels of a picture's side make one of the latent's.
    pub fn reduction(&self) -> usize {
        1 << (self.widths.len() - 1)
    }

    /// The channels of the latent.
    pub fn latent_channels(&self) -> usize {
        self.latent_channels
    }

    fn preset(changes: Value) -> Self {
        let base = json!({
            "_class_name": "AutoencoderKL", "block_out_channels": [128, 256, 512, 512], "layers_per_block": 2,
            "down_block_types": vec!["DownEncoderBlock2D"; 4], "up_block_types": vec!["UpDecoderBlock2D"; 4],
            "latent_channels": 4, "sample_size": 512, "scaling_factor": 0.18215,
        });
        preset(base, changes, Self::parse)
    }

    fn parse(json: JsonFile) -> Result<Self, FileError> {
        let expected = format!("a list of 1 to {MAX_LEVELS} widths");
        let levels = json.require::<Vec<usize>>("block_out_channels", &expected)?.len();
        if !(1..=MAX_LEVELS).contains(&levels) {
            return Err(json.refuse("block_out_channels", expected));
        }
        let fixed = json!({
            "_class_name": "AutoencoderKL", "act_fn": "silu", "in_channels": 3, "out_channels": 3,
            "down_block_types": vec!["DownEncoderBlock2D"; levels], "up_block_types": vec!["UpDecoderBlock2D"; levels],
            "mid_block_add_attention": true, "use_quant_conv": true, "use_post_quant_conv": true,
            "shift_factor": 0, "latents_mean": null, "latents_std": null,
        });
        for (key, value) in fixed.as_object().into_iter().flatten() {
            json.only(key, std::slice::from_ref(value))?;
        }
        let widths = per_level(&json, "block_out_channels", None, MAX_WIDTH, levels)?;
        let groups = count(&json, "norm_num_groups", Some(32), MAX_WIDTH)?;
        if widths.iter().any(|width| width % groups != 0) {
            return Err(json.refuse("norm_num_groups", "a divisor of every width in `block_out_channels`"));
        }
        let scaling_factor = json.get("scaling_factor", "a positive number")?.unwrap_or(0.18215);
        if scaling_factor <= 0.0 {
            return Err(json.refuse("scaling_factor", "a positive number"));
        }
        Ok(Self {
            widths,
            layers: count(&json, "layers_per_block", Some(1), MAX_LAYERS)?,
            groups,
            latent_channels: count(&json, "latent_channels", Some(4), MAX_WIDTH)?,
            scaling_factor,
            json,
        })
    }
}
