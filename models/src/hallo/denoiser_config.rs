//! The keys that Hallo adds to its denoiser's `config.json`.

use gradzoo_ops::files::{FileError, JsonFile};
use serde_json::{Map, Value, json};

use crate::settings::{MAX_LAYERS, MAX_WIDTH, count};
use crate::unet::Level;

const MOTION: &str = "motion_module_kwargs";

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
        refuse_other_stages(json, levels.len())?;
        let key = |name: &str| format!("{MOTION}.{name}");
        let nested = json.require::<Map<String, Value>>(MOTION, "an object")?;
        let nested = nested.into_iter().map(|(name, value)| (key(&name), value)).collect();
        let motion = JsonFile::from_value(json.path(), nested)?;
        require_true(&motion, &key("temporal_position_encoding"))?;
        motion.only(&key("temporal_attention_dim_div"), &[json!(1)])?;
        let expected = format!("1 to {MAX_LAYERS} times \"Temporal_Self\"");
        let kinds: Vec<String> = motion.require(&key("attention_block_types"), &expected)?;
        if !(1..=MAX_LAYERS).contains(&kinds.len()) || kinds.iter().any(|kind| kind != "Temporal_Self") {
            return Err(motion.refuse(&key("attention_block_types"), expected));
        }
        let narrowest = levels.iter().map(|level| level.width).min().unwrap_or(1);
        let layers = Self {
            audio_width: count(json, "audio_attention_dim", Some(768), MAX_WIDTH)?,
            max_frames: count(&motion, &key("temporal_position_encoding_max_len"), None, MAX_WIDTH)?,
            heads: count(&motion, &key("num_attention_heads"), None, narrowest)?,
            depth: count(&motion, &key("num_transformer_block"), None, MAX_LAYERS)?,
            attentions: kinds.len(),
            // The original has no such key. Its 32 groups are too many for a tiny model.
            groups: count(&motion, &key("norm_num_groups"), Some(32), MAX_WIDTH)?,
        };
        for (index, level) in levels.iter().enumerate() {
            if level.width % layers.groups != 0 {
                let expected = format!("a divisor of the width {} (the default is 32)", level.width);
                return Err(motion.refuse(&key("norm_num_groups"), expected));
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
fn refuse_other_stages(json: &JsonFile, levels: usize) -> Result<(), FileError> {
    for key in ["use_audio_module", "use_motion_module", "motion_module_mid_block", "use_inflated_groupnorm"]
    {
        require_true(json, key)?;
    }
    for key in ["motion_module_decoder_only", "unet_use_cross_frame_attention", "unet_use_temporal_attention"]
    {
        json.only(key, &[json!(false)])?;
    }
    json.only("motion_module_type", &[json!("Vanilla")])?;
    json.only("transformer_layers_per_block", &[json!(1), json!(vec![1; levels])])?;
    for (key, all) in [
        ("motion_module_resolutions", Vec::from_iter((0..levels).map(|level| json!(1 << level)))),
        ("stack_enable_blocks_depth", Vec::from_iter((0..levels).map(Value::from))),
        ("stack_enable_blocks_name", vec![json!("down"), json!("mid"), json!("up")]),
    ] {
        let expected = format!("a list with all of {} (nothing else is supported)", Value::from(all.clone()));
        let listed: Vec<Value> = json.require(key, &expected)?;
        if !all.iter().all(|entry| listed.contains(entry)) {
            return Err(json.refuse(key, expected));
        }
    }
    Ok(())
}

fn require_true(json: &JsonFile, key: &str) -> Result<(), FileError> {
    let expected = "true (nothing else is supported)";
    if json.require(key, expected)? { Ok(()) } else { Err(json.refuse(key, expected)) }
}
