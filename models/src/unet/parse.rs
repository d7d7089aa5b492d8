//! Reading a UNet's `config.json`.

use gradzoo_ops::files::{FileError, JsonFile};
use serde::Deserialize;
use serde_json::{Value, json};

use super::config::{Added, Level, UnetConfig};
use super::supported::refuse_unsupported;
use crate::settings::{Flag, Fraction, MAX_LAYERS, MAX_WIDTH, PerLevel, Width, Widths};

const MAX_LEVELS: usize = 8;

/// The arguments of diffusers' `UNet2DConditionModel` that may vary, with its defaults.
#[derive(Deserialize)]
struct Keys {
    #[serde(default = "Width::of::<4>")]
    in_channels: Width,
    #[serde(default = "Width::of::<4>")]
    out_channels: Width,
    block_out_channels: Widths<MAX_LEVELS>,
    down_block_types: Vec<String>,
    up_block_types: Vec<String>,
    #[serde(default = "PerLevel::of::<2>")]
    layers_per_block: PerLevel<MAX_LAYERS>,
    /// Despite its name, this is the number of heads.
    #[serde(default = "PerLevel::of::<8>")]
    attention_head_dim: PerLevel<MAX_WIDTH>,
    #[serde(default = "PerLevel::of::<1>")]
    transformer_layers_per_block: PerLevel<MAX_LAYERS>,
    cross_attention_dim: Width,
    #[serde(default = "Width::of::<32>")]
    norm_num_groups: Width,
    #[serde(default = "Fraction::epsilon")]
    norm_eps: Fraction,
    #[serde(default)]
    use_linear_projection: Flag,
    addition_embed_type: Option<Addition>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Addition {
    TextTime,
}

/// Those that go with an `addition_embed_type`.
#[derive(Deserialize)]
struct AddedKeys {
    addition_time_embed_dim: Width,
    projection_class_embeddings_input_dim: Width,
}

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
            json.only("addition_embed_type", &[Value::Null])?;
        }
        let keys: Keys = json.parse()?;
        let widths = keys.block_out_channels.0;
        let levels = widths.len();
        json.only("only_cross_attention", &[json!(false), json!(vec![false; levels])])?;
        let layers = keys.layers_per_block.spread(levels, &json, "layers_per_block")?;
        let heads = keys.attention_head_dim.spread(levels, &json, "attention_head_dim")?;
        let depths =
            keys.transformer_layers_per_block.spread(levels, &json, "transformer_layers_per_block")?;
        let down = attending_blocks(&keys.down_block_types, &format!("DownBlock{rank}"), levels)
            .map_err(|expected| json.refuse("down_block_types", expected))?;
        let up = attending_blocks(&keys.up_block_types, &format!("UpBlock{rank}"), levels)
            .map_err(|expected| json.refuse("up_block_types", expected))?;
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
            in_channels: keys.in_channels.0,
            out_channels: keys.out_channels.0,
            levels,
            context_width: keys.cross_attention_dim.0,
            groups: keys.norm_num_groups.0,
            epsilon: keys.norm_eps.0,
            linear_projection: keys.use_linear_projection.0,
            added: keys
                .addition_embed_type
                .map(|Addition::TextTime| added_conditioning(&json, keys.cross_attention_dim.0))
                .transpose()?,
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

/// Until a text encoder says better, there are six time ids, unless five leave exactly the context's width, as they do
/// where one encoder gives both the context and the pooled vector.
fn added_conditioning(json: &JsonFile, context_width: usize) -> Result<Added, FileError> {
    let keys: AddedKeys = json.parse()?;
    let (width, id_width) = (keys.projection_class_embeddings_input_dim.0, keys.addition_time_embed_dim.0);
    let mut choices = Added::TIME_IDS.into_iter().map(|time_ids| Added { width, id_width, time_ids });
    let Some(added) = choices.find(|choice| choice.pooled_width() > 0) else {
        let expected = format!("more than the {} channels of five time ids", 5 * id_width);
        return Err(json.refuse("projection_class_embeddings_input_dim", expected));
    };
    Ok(added.beside(context_width).unwrap_or(added))
}

/// For each of the `kinds` of block, whether it has transformers. The error is what was expected.
fn attending_blocks(kinds: &[String], without: &str, levels: usize) -> Result<Vec<bool>, String> {
    let with = format!("CrossAttn{without}");
    if kinds.len() != levels || kinds.iter().any(|kind| *kind != with && *kind != without) {
        return Err(format!("{levels} entries, each \"{with}\" or \"{without}\""));
    }
    Ok(kinds.iter().map(|kind| *kind == with).collect())
}
