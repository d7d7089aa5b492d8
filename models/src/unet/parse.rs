//! Reading a UNet's `config.json`.

use gradzoo_ops::files::{FileError, JsonFile};
use serde_json::json;

use super::config::{Added, Level, TIME_IDS, UnetConfig};
use super::supported::refuse_unsupported;
use crate::settings::{MAX_LAYERS, MAX_WIDTH, count, flag, fraction, per_level};

const MAX_LEVELS: usize = 8;

impl UnetConfig {
    /// That of a UNet of plain stages, for images or inflated.
    pub(crate) fn parse(json: JsonFile) -> Result<Self, FileError> {
        for key in ["use_motion_module", "use_audio_module", "use_inflated_groupnorm"] {
            json.only(key, &[json!(false)])?;
        }
        let is_inflated = json.keys().get("_class_name").is_some_and(|name| name == "UNet3DConditionModel");
        let config = Self::parse_skeleton(json, is_inflated)?;
        Ok(Self { is_inflated, activation_factor: if is_inflated { 2.0 } else { 1.0 }, ..config })
    }

    /// The keys that every family's UNet has. The classes of one for video have `3D` in their names.
    pub(crate) fn parse_skeleton(json: JsonFile, is_video: bool) -> Result<Self, FileError> {
        let rank = if is_video { "3D" } else { "2D" };
        refuse_unsupported(&json, rank)?;
        if is_video {
            json.only("addition_embed_type", &[])?;
        }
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
        let down = attending_blocks(&json, "down_block_types", &format!("DownBlock{rank}"), levels)?;
        let up = attending_blocks(&json, "up_block_types", &format!("UpBlock{rank}"), levels)?;
        let level = |index: usize| Level {
            width: widths[index],
            layers: layers[index],
            heads: heads[index],
            depth: depths[index],
            attends_down: down[index],
            attends_up: up[levels - 1 - index],
        };
        let levels: Vec<_> = (0..levels).map(level).collect();
        let config = Self {
            in_channels: count(&json, "in_channels", Some(4), MAX_WIDTH)?,
            out_channels: count(&json, "out_channels", Some(4), MAX_WIDTH)?,
            levels,
            context_width: count(&json, "cross_attention_dim", None, MAX_WIDTH)?,
            groups: count(&json, "norm_num_groups", Some(32), MAX_WIDTH)?,
            epsilon: fraction(&json, "norm_eps", 1e-5)?,
            linear_projection: flag(&json, "use_linear_projection")?,
            added: added_conditioning(&json)?,
            is_inflated: false,
            has_output_layers: true,
            activation_factor: 1.0,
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

fn added_conditioning(json: &JsonFile) -> Result<Option<Added>, FileError> {
    json.only("addition_embed_type", &[json!("text_time")])?;
    if json.get::<String>("addition_embed_type", "a name")?.is_none() {
        return Ok(None);
    }
    let (key, id_width) =
        ("projection_class_embeddings_input_dim", count(json, "addition_time_embed_dim", None, MAX_WIDTH)?);
    match count(json, key, None, MAX_WIDTH)?.saturating_sub(TIME_IDS * id_width) {
        0 => Err(json.refuse(key, format!("more than the {} channels of the time ids", TIME_IDS * id_width))),
        pooled_width => Ok(Some(Added { pooled_width, id_width })),
    }
}

/// For each block in the list under `key`, whether it has transformers.
fn attending_blocks(
    json: &JsonFile,
    key: &str,
    without: &str,
    levels: usize,
) -> Result<Vec<bool>, FileError> {
    let with = format!("CrossAttn{without}");
    let expected = format!("{levels} entries, each \"{with}\" or \"{without}\"");
    let kinds: Vec<String> = json.require(key, &expected)?;
    if kinds.len() == levels && kinds.iter().all(|kind| *kind == with || *kind == without) {
        Ok(kinds.iter().map(|kind| *kind == with).collect())
    } else {
        Err(json.refuse(key, expected))
    }
}
