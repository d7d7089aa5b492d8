//! The UNet's architecture.

use std::path::Path;

use gradzoo_ops::files::{FileError, JsonFile};
use serde_json::{Value, json};

use super::transformer::Sizes;

/// The architecture of a conditional UNet, as diffusers describes it.
#[derive(Clone, Debug)]
pub struct UnetConfig {
    pub(crate) json: JsonFile,
    pub(super) in_channels: usize,
    pub(super) out_channels: usize,
    /// From the finest to the coarsest.
    pub(crate) levels: Vec<Level>,
    pub(super) context_width: usize,
    pub(super) groups: usize,
    pub(super) epsilon: f64,
    pub(super) linear_projection: bool,
    pub(super) added: Option<Added>,
    pub(super) is_inflated: bool,
    /// False for a UNet that is run only for what happens inside it.
    pub(crate) has_output_layers: bool,
    /// How many times the activations of an image model's its stages keep.
    pub(crate) activation_factor: f64,
}

/// SDXL's added conditioning: a pooled text vector, and after it a sinusoid for each time id.
#[derive(Clone, Copy, Debug)]
pub(super) struct Added {
    /// Of all of it. The config does not say how it divides.
    pub(super) width: usize,
    /// Of one sinusoid.
    pub(super) id_width: usize,
    pub(super) time_ids: usize,
}

impl Added {
    /// Two each for the original size and the crop, and then two for the target size or one for an aesthetic score.
    pub(super) const TIME_IDS: [usize; 2] = [6, 5];

    pub(super) fn pooled_width(self) -> usize {
        self.width.saturating_sub(self.time_ids * self.id_width)
    }

    /// The same with as many time ids as leave room for a pooled vector of this width, if some number does.
    pub(super) fn beside(self, pooled_width: usize) -> Option<Self> {
        let mut choices = Self::TIME_IDS.into_iter().map(|time_ids| Self { time_ids, ..self });
        choices.find(|choice| choice.pooled_width() == pooled_width)
    }
}

/// One resolution of the UNet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Level {
    pub(crate) width: usize,
    /// Resnets on the way down. There is one more on the way up.
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    /// Blocks in each transformer.
    pub(crate) depth: usize,
    pub(crate) attends_down: bool,
    pub(crate) attends_up: bool,
}

impl UnetConfig {
    /// Reads the `config.json` of a 2D UNet, or of Tune-A-Video's. A value that is not supported is refused by its key.
    ///
    /// Keys that diffusers does not know are ignored, as diffusers ignores them.
    pub fn from_file(path: &Path) -> Result<Self, FileError> {
        Self::parse(JsonFile::open(path)?)
    }

    /// The channels of the latent that goes in.
    pub fn in_channels(&self) -> usize {
        self.in_channels
    }

    /// The channels of the prediction.
    pub fn out_channels(&self) -> usize {
        self.out_channels
    }

    /// The width of a token of the context.
    pub fn context_width(&self) -> usize {
        self.context_width
    }

    /// The side of the latents that it was trained on, if its config says.
    pub fn sample_size(&self) -> Option<usize> {
        self.json.get::<std::num::NonZeroU16>("sample_size", "").ok().flatten().map(|side| side.get().into())
    }

    /// The number of resolutions. Each halves the side of the one before, rounding up.
    pub fn levels(&self) -> usize {
        self.levels.len()
    }

    /// Whether the transformers project with linear layers, as from Stable Diffusion 2 on, or with convolutions.
    pub fn uses_linear_projection(&self) -> bool {
        self.linear_projection
    }

    /// The width of the pooled text vector, if the UNet takes one and the time ids, as SDXL's does.
    pub fn pooled_width(&self) -> Option<usize> {
        self.added.map(Added::pooled_width)
    }

    /// How many [time ids](crate::Context::with_added) a sample has: 6, 5 or none.
    pub fn time_ids(&self) -> usize {
        self.added.map_or(0, |added| added.time_ids)
    }

    /// The same with this many time ids, if it takes any and they leave room for a pooled vector.
    pub(crate) fn with_time_ids(&self, time_ids: usize) -> Option<Self> {
        let added = Added { time_ids, ..self.added? };
        let fits = Added::TIME_IDS.contains(&time_ids) && added.pooled_width() > 0;
        fits.then(|| Self { added: Some(added), ..self.clone() })
    }

    /// The same for a text encoder whose pooled vector has this width, if that fits.
    pub(crate) fn with_pooled_width(&self, width: usize) -> Option<Self> {
        Some(Self { added: Some(self.added?.beside(width)?), ..self.clone() })
    }

    /// Whether this is Tune-A-Video's UNet.
    pub fn is_inflated(&self) -> bool {
        self.is_inflated
    }

    /// Tune-A-Video's UNet on this skeleton. SDXL's cannot be inflated.
    pub fn inflated(&self) -> Result<Self, FileError> {
        Self::parse(JsonFile::from_value(self.json.path(), self.keys_in_3d())?)
    }

    /// Roughly how many values one frame's forward pass keeps for the backward pass, without checkpointing.
    pub fn activations(&self, side: usize) -> f64 {
        let at_level = |(index, level): (usize, &Level)| {
            let pixels = (side.div_ceil(1 << index) as f64).powi(2);
            let per_pixel = 12.0 * level.width as f64;
            let transformer = 2.0 * level.depth as f64 * per_pixel;
            let attends = level.attends_down || level.attends_up;
            (2 * level.layers + 1) as f64 * pixels * (per_pixel + if attends { transformer } else { 0.0 })
        };
        self.activation_factor * self.levels.iter().enumerate().map(at_level).sum::<f64>()
    }

    pub(super) fn time_width(&self) -> usize {
        4 * self.first_width()
    }

    pub(crate) fn first_width(&self) -> usize {
        self.levels[0].width
    }

    pub(crate) fn transformer_sizes(&self, Level { width, heads, depth, .. }: Level) -> Sizes {
        Sizes {
            channels: width,
            width,
            heads,
            depth,
            groups: self.groups,
            linear_projection: self.linear_projection,
        }
    }

    /// Refuses an `other` UNet whose transformers are not those of this one, in their number and sizes.
    pub(crate) fn check_same_skeleton(&self, other: &Self) -> Result<(), FileError> {
        let skeleton = |config: &Self| {
            let each = |value: fn(&Level) -> usize| json!(Vec::from_iter(config.levels.iter().map(value)));
            [
                ("in_channels", json!(config.in_channels)),
                ("cross_attention_dim", json!(config.context_width)),
                ("block_out_channels", each(|level| level.width)),
                ("layers_per_block", each(|level| level.layers)),
                ("attention_head_dim", each(|level| level.heads)),
                ("transformer_layers_per_block", each(|level| level.depth)),
                ("down_block_types", config.keys_in_3d()["down_block_types"].clone()),
                ("up_block_types", config.keys_in_3d()["up_block_types"].clone()),
            ]
        };
        match skeleton(self).into_iter().zip(skeleton(other)).find(|(own, other)| own != other) {
            Some(((key, own), _)) => {
                Err(other.json.refuse(key, format!("what matches the denoiser's {own}")))
            }
            None => Ok(()),
        }
    }

    /// The config with the class names of the video UNets. Older files name no class for the mid block.
    pub(crate) fn keys_in_3d(&self) -> Value {
        let mut keys = Value::from(self.json.keys().clone());
        keys["_class_name"] = json!("UNet3DConditionModel");
        keys["mid_block_type"] = json!("UNetMidBlock3DCrossAttn");
        for key in ["down_block_types", "up_block_types"] {
            for kind in keys[key].as_array_mut().into_iter().flatten() {
                *kind = json!(kind.as_str().map(|name| name.replace("2D", "3D")));
            }
        }
        keys
    }
}
