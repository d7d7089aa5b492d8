//! The UNets that the zoo knows by name. Each goes through the parser that reads files.

use serde_json::{Value, json};

use super::UnetConfig;
use crate::settings::preset;

impl UnetConfig {
    /// Stable Diffusion 1.5.
    pub fn sd15() -> Self {
        preset(sd15_keys(), json!({}), Self::parse)
    }

    /// Stable Diffusion 2.1.
    pub fn sd21() -> Self {
        let changes = json!({
            "attention_head_dim": [5, 10, 20, 20], "cross_attention_dim": 1024, "use_linear_projection": true,
            "upcast_attention": true, "sample_size": 96,
        });
        preset(sd15_keys(), changes, Self::parse)
    }

    /// The base model of SDXL.
    pub fn sdxl() -> Self {
        preset(sdxl_keys(), json!({}), Self::parse)
    }

    pub(crate) fn sd15_tiny() -> Self {
        preset(sd15_keys(), tiny_keys(), Self::parse)
    }

    pub(crate) fn sd21_tiny() -> Self {
        let changes = json!({
            "block_out_channels": [8, 12, 16, 16], "layers_per_block": 1, "norm_num_groups": 2,
            "attention_head_dim": [2, 3, 4, 4], "cross_attention_dim": 10, "use_linear_projection": true,
            "sample_size": 16,
        });
        preset(sd15_keys(), changes, Self::parse)
    }

    pub(crate) fn sdxl_tiny() -> Self {
        let changes = json!({
            "block_out_channels": [8, 12, 16], "layers_per_block": 1, "norm_num_groups": 4,
            "attention_head_dim": [2, 3, 4], "transformer_layers_per_block": [1, 1, 2], "cross_attention_dim": 20,
            "addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 34, "sample_size": 8,
        });
        preset(sdxl_keys(), changes, Self::parse)
    }
}

pub(crate) fn sd15_keys() -> Value {
    let (down, up) = ("CrossAttnDownBlock2D", "CrossAttnUpBlock2D");
    json!({
        "_class_name": "UNet2DConditionModel", "in_channels": 4, "out_channels": 4, "sample_size": 64,
        "down_block_types": [down, down, down, "DownBlock2D"], "up_block_types": ["UpBlock2D", up, up, up],
        "block_out_channels": [320, 640, 1280, 1280], "layers_per_block": 2, "norm_num_groups": 32,
        "attention_head_dim": 8, "cross_attention_dim": 768,
    })
}

/// What makes Stable Diffusion 1.5 tiny.
pub(crate) fn tiny_keys() -> Value {
    json!({
        "block_out_channels": [8, 12, 16, 16], "layers_per_block": 1, "norm_num_groups": 4,
        "attention_head_dim": 2, "cross_attention_dim": 12, "sample_size": 16,
    })
}

fn sdxl_keys() -> Value {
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
