//! The keys that Hallo adds to its denoiser's `config.json`.

use std::fmt::Debug;

use gradzoo_ops::files::{FileError, JsonFile};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::settings::{Layers, MAX_LAYERS, Width};
use crate::unet::Level;

#[derive(Deserialize)]
struct Keys {
    #[serde(default = "Width::of::<768>")]
    audio_attention_dim: Width,
    motion_module_kwargs: MotionKeys,
    motion_module_resolutions: Vec<usize>,
    stack_enable_blocks_depth: Vec<usize>,
    stack_enable_blocks_name: Vec<String>,
}

#[derive(Deserialize)]
struct MotionKeys {
    attention_block_types: Vec<String>,
    num_attention_heads: Width,
    num_transformer_block: Layers,
    temporal_position_encoding: bool,
    temporal_position_encoding_max_len: Width,
    #[serde(default = "Width::of::<1>")]
    temporal_attention_dim_div: Width,
    /// The original has no such key. Its 32 groups are too many for a tiny model.
    #[serde(default = "Width::of::<32>")]
    norm_num_groups: Width,
}

/// The sizes of the audio and motion modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct HalloLayers {
    /// Of an audio token.
    pub(super) audio_width: usize,
    /// The length of the position encoding, which bounds the frames and the motion frames together.
    pub(super) max_frames: usize,
    pub(super) heads: usize,
    pub(super) depth: usize,
    /// In each block of a motion module.
    pub(super) attentions: usize,
    pub(super) groups: usize,
}

impl HalloLayers {
    pub(super) fn parse(json: &JsonFile, levels: &[Level]) -> Result<Self, FileError> {
        let keys: Keys = json.parse()?;
        refuse_other_stages(json, &keys, levels.len())?;
        let motion = &keys.motion_module_kwargs;
        let refuse = |key, expected: &str| Err(json.refuse_within(&["motion_module_kwargs", key], expected));
        if !motion.temporal_position_encoding {
            return refuse("temporal_position_encoding", "true (nothing else is supported)");
        }
        if motion.temporal_attention_dim_div.0 != 1 {
            return refuse("temporal_attention_dim_div", "1 (nothing else is supported)");
        }
        let kinds = &motion.attention_block_types;
        if !(1..=MAX_LAYERS).contains(&kinds.len()) || kinds.iter().any(|kind| kind != "Temporal_Self") {
            return refuse("attention_block_types", &format!("1 to {MAX_LAYERS} times \"Temporal_Self\""));
        }
        let layers = Self {
            audio_width: keys.audio_attention_dim.0,
            max_frames: motion.temporal_position_encoding_max_len.0,
            heads: motion.num_attention_heads.0,
            depth: motion.num_transformer_block.0,
            attentions: kinds.len(),
            groups: motion.norm_num_groups.0,
        };
        for (index, level) in levels.iter().enumerate() {
            if layers.heads > level.width {
                return refuse("num_attention_heads", &format!("at most the width {}", level.width));
            }
            if level.width % layers.groups != 0 {
                return refuse(
                    "norm_num_groups",
                    &format!("a divisor of the width {} (the default is 32)", level.width),
                );
            }
            // The bank's tokens become frames again, so none of their channels may be rounded away.
            let attends = level.attends_down || level.attends_up || index + 1 == levels.len();
            let finer = levels[index.saturating_sub(1)].width;
            if attends && (level.width % level.heads != 0 || level.heads > finer) {
                let expected = format!("a divisor of the width {} that is at most {finer}", level.width);
                return Err(json.refuse("attention_head_dim", expected));
            }
        }
        Ok(layers)
    }
}

/// Only stage 2's arrangement is supported: an audio and a motion module in every place that can have one.
fn refuse_other_stages(json: &JsonFile, keys: &Keys, levels: usize) -> Result<(), FileError> {
    for key in ["use_audio_module", "use_motion_module", "motion_module_mid_block", "use_inflated_groupnorm"]
    {
        if json.keys().get(key) != Some(&Value::Bool(true)) {
            return Err(json.refuse(key, "true (nothing else is supported)"));
        }
    }
    json.only_as_in(&json!({
        "motion_module_type": "Vanilla", "motion_module_decoder_only": false,
        "unet_use_cross_frame_attention": false, "unet_use_temporal_attention": false,
    }))?;
    json.only("transformer_layers_per_block", &[json!(1), json!(vec![1; levels])])?;
    let depths = Vec::from_iter(0..levels);
    let resolutions = Vec::from_iter(depths.iter().map(|depth| 1 << depth));
    let places = ["down", "mid", "up"].map(String::from);
    require_all(json, "motion_module_resolutions", &keys.motion_module_resolutions, &resolutions)?;
    require_all(json, "stack_enable_blocks_depth", &keys.stack_enable_blocks_depth, &depths)?;
    require_all(json, "stack_enable_blocks_name", &keys.stack_enable_blocks_name, &places)
}

fn require_all<T: PartialEq + Debug>(
    json: &JsonFile,
    key: &str,
    listed: &[T],
    all: &[T],
) -> Result<(), FileError> {
    if all.iter().all(|entry| listed.contains(entry)) {
        return Ok(());
    }
    Err(json.refuse(key, format!("a list with all of {all:?} (nothing else is supported)")))
}
