//! The autoencoder's `config.json`.

use std::path::Path;

use gradzoo_ops::files::{FileError, JsonFile};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::settings::{Layers, Width, Widths, preset};
use crate::weights::CONFIG;
use crate::{ModelFolder, StableDiffusionConfig};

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

/// The arguments of diffusers' `AutoencoderKL` that may vary, with its defaults.
#[derive(Deserialize)]
struct Keys {
    block_out_channels: Widths<MAX_LEVELS>,
    #[serde(default = "Layers::of::<1>")]
    layers_per_block: Layers,
    #[serde(default = "Width::of::<32>")]
    norm_num_groups: Width,
    #[serde(default = "Width::of::<4>")]
    latent_channels: Width,
    #[serde(default = "usual_scaling_factor")]
    scaling_factor: f64,
}

fn usual_scaling_factor() -> f64 {
    0.18215
}

impl VaeConfig {
    /// Reads a `config.json`. A value that is not supported is refused by its key.
    pub fn from_file(path: &Path) -> Result<Self, FileError> {
        Self::parse(JsonFile::open(path)?)
    }

    /// That of the component `vae`, or of a single-file checkpoint.
    pub fn from_folder(folder: &ModelFolder) -> Result<Self, FileError> {
        let Some(file) = folder.bare_file("vae") else {
            return Self::from_file(&folder.required("vae")?.join(CONFIG));
        };
        let is_sdxl = StableDiffusionConfig::from_single_file(file)?.unet().pooled_width().is_some();
        Ok(if is_sdxl { Self::sdxl() } else { Self::sd() })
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

    /// Roughly how many values are alive at once while it encodes or decodes an image of this many `pixels`.
    pub fn activations(&self, pixels: usize) -> f64 {
        // The decoder enters each level with the channels of the one below it.
        let at_level = |level: usize| {
            let channels = self.widths[level..].iter().take(2).max().copied().unwrap_or(0);
            4.0 * channels as f64 * pixels as f64 / 4f64.powi(level as i32)
        };
        (0..self.widths.len()).map(at_level).fold(0.0, f64::max)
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
        let keys: Keys = json.parse()?;
        let (widths, groups) = (keys.block_out_channels.0, keys.norm_num_groups.0);
        let levels = widths.len();
        json.only_as_in(&json!({
            "_class_name": "AutoencoderKL", "act_fn": "silu", "in_channels": 3, "out_channels": 3,
            "down_block_types": vec!["DownEncoderBlock2D"; levels], "up_block_types": vec!["UpDecoderBlock2D"; levels],
            "mid_block_add_attention": true, "use_quant_conv": true, "use_post_quant_conv": true,
            "latents_mean": null, "latents_std": null,
        }))?;
        json.only("shift_factor", &[Value::Null, json!(0)])?;
        if widths.iter().any(|width| width % groups != 0) {
            return Err(json.refuse("norm_num_groups", "a divisor of every width in `block_out_channels`"));
        }
        if keys.scaling_factor <= 0.0 {
            return Err(json.refuse("scaling_factor", "a positive number"));
        }
        Ok(Self {
            widths,
            layers: keys.layers_per_block.0,
            groups,
            latent_channels: keys.latent_channels.0,
            scaling_factor: keys.scaling_factor,
            json,
        })
    }
}
