//! The UNets that the zoo knows by name. Each goes through the parser that reads files.

use serde_json::{Value, json};

use super::UnetConfig;
use super::parse::Role;
use crate::settings::preset;

impl UnetConfig {
    /// Stable Diffusion 1.5.
    pub fn sd15() -> Self {
        preset(sd15(), json!({}), Self::parse)
    }

    /// Stable Diffusion 2.1.
    pub fn sd21() -> Self {
        let changes = json!({
            "attention_head_dim": [5, 10, 20, 20], "cross_attention_dim": 1024, "use_linear_projection": true,
            "upcast_attention": true, "sample_size": 96,
        });
        preset(sd15(), changes, Self::parse)
    }

    /// The base model of SDXL.
    pub fn sdxl() -> Self {
        preset(sdxl(), json!({}), Self::parse)
    }

    pub(crate) fn sd15_tiny() -> Self {
        preset(sd15(), tiny(), Self::parse)
    }

    pub(crate) fn sd21_tiny() -> Self {
        let changes = json!({
            "block_out_channels": [8, 12, 16, 16], "layers_per_block": 1, "norm_num_groups": 2,
            "attention_head_dim": [2, 3, 4, 4], "cross_attention_dim": 10, "use_linear_projection": true,
            "sample_size": 16,
        });
        preset(sd15(), changes, Self::parse)
    }

    pub(crate) fn sdxl_tiny() -> Self {
        let changes = json!({
            "block_out_channels": [8, 12, 16], "layers_per_block": 1, "norm_num_groups": 4,
            "attention_head_dim": [2, 3, 4], "transformer_layers_per_block": [1, 1, 2], "cross_attention_dim": 20,
            "addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 34, "sample_size": 8,
        });
        preset(sdxl(), changes, Self::parse)
    }

    /// The reference UNet and the denoiser.
    pub(crate) fn hallo() -> [Self; 2] {
        let motion = json!({"num_attention_heads": 8, "temporal_position_encoding_max_len": 32});
        hallo(json!({}), 768, motion)
    }

    pub(crate) fn hallo_tiny() -> [Self; 2] {
        let motion =
            json!({"num_attention_heads": 4, "temporal_position_encoding_max_len": 12, "norm_num_groups": 2});
        hallo(tiny(), 6, motion)
    }
}

fn sd15() -> Value {
    let (down, up) = ("CrossAttnDownBlock2D", "CrossAttnUpBlock2D");
    json!({
        "_class_name": "UNet2DConditionModel", "in_channels": 4, "out_channels": 4, "sample_size": 64,
        "down_block_types": [down, down, down, "DownBlock2D"], "up_block_types": ["UpBlock2D", up, up, up],
        "block_out_channels": [320, 640, 1280, 1280], "layers_per_block": 2, "norm_num_groups": 32,
        "attention_head_dim": 8, "cross_attention_dim": 768,
    })
}

/// What makes Stable Diffusion 1.5 tiny.
fn tiny() -> Value {
    json!({
        "block_out_channels": [8, 12, 16, 16], "layers_per_block": 1, "norm_num_groups": 4,
        "attention_head_dim": 2, "cross_attention_dim": 12, "sample_size": 16,
    })
}

fn sdxl() -> Value {
    let (down, up) = ("CrossAttnDownBlock2D", "CrossAttnUpBlock2D");
    json!({
        "_class_name": "UNet2DConditionModel", "in_channels": 4, "out_channels": 4, "sample_size": 128,
        "down_block_types": ["DownBlock2D", down, down], "up_block_types": [up, up, "UpBlock2D"],
        "block_out_channels": [320, 640, 1280], "layers_per_block": 2, "norm_num_groups": 32,
        "attention_head_dim": [5, 10, 20], "transformer_layers_per_block": [1, 2, 10], "cross_attention_dim": 2048,
        "use_linear_projection": true, "addition_embed_type": "text_time", "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    })
}

/// Hallo's two UNets on Stable Diffusion 1.5 with these `changes`.
fn hallo(changes: Value, audio_width: usize, mut motion: Value) -> [UnetConfig; 2] {
    let reference = preset(sd15(), changes, |json| UnetConfig::parse_as(json, Role::Reference));
    motion["attention_block_types"] = json!(["Temporal_Self", "Temporal_Self"]);
    motion["num_transformer_block"] = json!(1);
    motion["temporal_position_encoding"] = json!(true);
    let stage2 = json!({
        "use_inflated_groupnorm": true, "use_audio_module": true, "audio_attention_dim": audio_width,
        "stack_enable_blocks_name": ["up", "down", "mid"], "stack_enable_blocks_depth": [0, 1, 2, 3],
        "use_motion_module": true, "motion_module_type": "Vanilla", "motion_module_mid_block": true,
        "motion_module_resolutions": [1, 2, 4, 8], "motion_module_kwargs": motion,
    });
    let denoiser = preset(reference.keys_in_3d(), stage2, |json| UnetConfig::parse_as(json, Role::Animated));
    [reference, denoiser]
}
