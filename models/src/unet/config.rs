//! The UNet's `config.json`.

use std::path::Path;

use gradzoo_ops::files::{FileError, JsonFile};
use serde_json::{Value, json};

use crate::settings::{MAX_LAYERS, MAX_WIDTH, count, flag, fraction, per_level, preset};

const MAX_LEVELS: usize = 8;

/// The architecture of a conditional UNet, as diffusers describes it.
#[derive(Clone, Debug)]
pub struct UnetConfig {
    pub(crate) json: JsonFile,
    pub(super) in_channels: usize,
    pub(super) out_channels: usize,
    /// From the finest to the coarsest.
    pub(super) levels: Vec<Level>,
    pub(super) context_width: usize,
    pub(super) groups: usize,
    pub(super) epsilon: f64,
    pub(super) linear_projection: bool,
}

/// One resolution of the UNet.
#[derive(Clone, Copy, Debug)]
pub(super) struct Level {
    pub(super) width: usize,
    /// Resnets on the way down. There is one more on the way up.
    pub(super) layers: usize,
    pub(super) heads: usize,
    /// Blocks in each transformer.
    pub(super) depth: usize,
    pub(super) attends_down: bool,
    pub(super) attends_up: bool,
}

impl UnetConfig {
    /// Reads a `config.json`. A value that is not supported is refused by its key.
    ///
    /// Keys that diffusers does not know are ignored, as diffusers ignores them.
    pub fn from_file(path: &Path) -> Result<Self, FileError> {
        Self::parse(JsonFile::open(path)?)
    }

    /// Stable Diffusion 1.5.
    pub fn sd15() -> Self {
        Self::preset(json!({}))
    }

    /// Stable Diffusion 2.1.
    pub fn sd21() -> Self {
        Self::preset(json!({
            "attention_head_dim": [5, 10, 20, 20], "cross_attention_dim": 1024, "use_linear_projection": true,
            "upcast_attention": true, "sample_size": 96,
        }))
    }

    pub(crate) fn sd15_tiny() -> Self {
        Self::preset(json!({
            "block_out_channels": [8, 12, 16, 16], "layers_per_block": 1, "norm_num_groups": 4,
            "attention_head_dim": 2, "cross_attention_dim": 12, "sample_size": 16,
        }))
    }

    pub(crate) fn sd21_tiny() -> Self {
        Self::preset(json!({
            "block_out_channels": [8, 12, 16, 16], "layers_per_block": 1, "norm_num_groups": 2,
            "attention_head_dim": [2, 3, 4, 4], "cross_attention_dim": 10, "use_linear_projection": true,
            "sample_size": 16,
        }))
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

    /// The number of resolutions. Each halves the side of the one before, rounding up.
    pub fn levels(&self) -> usize {
        self.levels.len()
    }

    /// Whether the transformers project with linear layers, as from Stable Diffusion 2 on, or with convolutions.
    pub fn uses_linear_projection(&self) -> bool {
        self.linear_projection
    }

    /// Roughly how many values one sample's forward pass keeps for the backward pass, without checkpointing.
    pub fn activations(&self, side: usize) -> f64 {
        let at_level = |(index, level): (usize, &Level)| {
            let pixels = (side.div_ceil(1 << index) as f64).powi(2);
            let per_pixel = 20.0 * level.width as f64;
            let transformer = level.depth as f64 * (2.0 * per_pixel + 2.0 * level.heads as f64 * pixels);
            let attends = level.attends_down || level.attends_up;
            (2 * level.layers + 1) as f64 * pixels * (per_pixel + if attends { transformer } else { 0.0 })
        };
        self.levels.iter().enumerate().map(at_level).sum()
    }

    pub(super) fn time_width(&self) -> usize {
        4 * self.levels[0].width
    }

    fn preset(changes: Value) -> Self {
        let (down, up) = ("CrossAttnDownBlock2D", "CrossAttnUpBlock2D");
        let sd15 = json!({
            "_class_name": "UNet2DConditionModel", "in_channels": 4, "out_channels": 4, "sample_size": 64,
            "down_block_types": [down, down, down, "DownBlock2D"], "up_block_types": ["UpBlock2D", up, up, up],
            "block_out_channels": [320, 640, 1280, 1280], "layers_per_block": 2, "norm_num_groups": 32,
            "attention_head_dim": 8, "cross_attention_dim": 768,
        });
        preset(sd15, changes, Self::parse)
    }

    fn parse(json: JsonFile) -> Result<Self, FileError> {
        refuse_unsupported(&json)?;
        let expected = format!("a list of 1 to {MAX_LEVELS} widths");
        let levels = json.require::<Vec<usize>>("block_out_channels", &expected)?.len();
        if !(1..=MAX_LEVELS).contains(&levels) {
            return Err(json.refuse("block_out_channels", expected));
        }
        json.only("only_cross_attention", &[json!(false), json!(vec![false; levels])])?;
        let widths = per_level(&json, "block_out_channels", None, MAX_WIDTH, levels)?;
        let layers = per_level(&json, "layers_per_block", Some(2), MAX_LAYERS, levels)?;
        // Despite its name, this key is the number of heads.
        let heads = per_level(&json, "attention_head_dim", Some(8), MAX_WIDTH, levels)?;
        let depths = per_level(&json, "transformer_layers_per_block", Some(1), MAX_LAYERS, levels)?;
        let down = attending_blocks(&json, "down_block_types", "Down", levels)?;
        let up = attending_blocks(&json, "up_block_types", "Up", levels)?;
        let level = |index: usize| Level {
            width: widths[index],
            layers: layers[index],
            heads: heads[index],
            depth: depths[index],
            attends_down: down[index],
            attends_up: up[levels - 1 - index],
        };
        let config = Self {
            in_channels: count(&json, "in_channels", Some(4), MAX_WIDTH)?,
            out_channels: count(&json, "out_channels", Some(4), MAX_WIDTH)?,
            levels: (0..levels).map(level).collect(),
            context_width: count(&json, "cross_attention_dim", None, MAX_WIDTH)?,
            groups: count(&json, "norm_num_groups", Some(32), MAX_WIDTH)?,
            epsilon: fraction(&json, "norm_eps", 1e-5)?,
            linear_projection: flag(&json, "use_linear_projection")?,
            json,
        };
        config.check_widths()?;
        Ok(config)
    }

    fn check_widths(&self) -> Result<(), FileError> {
        for (index, Level { width, heads, attends_down, attends_up, .. }) in self.levels.iter().enumerate() {
            if width % self.groups != 0 {
                let expected = format!("a divisor of every width in `block_out_channels`, such as {width}");
                return Err(self.json.refuse("norm_num_groups", expected));
            }
            if heads > width && (*attends_down || *attends_up || index == self.levels.len() - 1) {
                return Err(self
                    .json
                    .refuse("attention_head_dim", format!("at most {width} heads for {width} channels")));
            }
        }
        Ok(())
    }
}

/// For each block in the list under `key`, whether it has transformers.
fn attending_blocks(json: &JsonFile, key: &str, way: &str, levels: usize) -> Result<Vec<bool>, FileError> {
    let (with, without) = (format!("CrossAttn{way}Block2D"), format!("{way}Block2D"));
    let expected = format!("{levels} entries, each \"{with}\" or \"{without}\"");
    let kinds: Vec<String> = json.require(key, &expected)?;
    if kinds.len() == levels && kinds.iter().all(|kind| *kind == with || *kind == without) {
        Ok(kinds.iter().map(|kind| *kind == with).collect())
    } else {
        Err(json.refuse(key, expected))
    }
}

/// Every argument of diffusers' UNet that changes what it computes and that has one supported value.
fn refuse_unsupported(json: &JsonFile) -> Result<(), FileError> {
    let fixed = json!({
        "_class_name": "UNet2DConditionModel", "act_fn": "silu", "attention_type": "default",
        "mid_block_type": "UNetMidBlock2DCrossAttn", "time_embedding_type": "positional",
        "resnet_time_scale_shift": "default", "flip_sin_to_cos": true, "freq_shift": 0, "dropout": 0,
        "conv_in_kernel": 3, "conv_out_kernel": 3, "downsample_padding": 1, "mid_block_scale_factor": 1,
        "resnet_out_scale_factor": 1, "center_input_sample": false, "class_embeddings_concat": false,
        "dual_cross_attention": false, "mid_block_only_cross_attention": false, "resnet_skip_time_act": false,
        "addition_embed_type": null, "class_embed_type": null, "cross_attention_norm": null,
        "encoder_hid_dim": null, "encoder_hid_dim_type": null, "num_attention_heads": null,
        "num_class_embeds": null, "reverse_transformer_layers_per_block": null, "time_cond_proj_dim": null,
        "time_embedding_act_fn": null, "time_embedding_dim": null, "timestep_post_act": null,
    });
    for (key, value) in fixed.as_object().into_iter().flatten() {
        json.only(key, std::slice::from_ref(value))?;
    }
    // Null is not the default here: it means no mid block, and no group norms.
    match ["mid_block_type", "norm_num_groups"]
        .into_iter()
        .find(|key| json.keys().get(*key) == Some(&Value::Null))
    {
        Some(key) => Err(json.refuse(key, "a value (a UNet without this part is not supported)")),
        None => Ok(()),
    }
}
