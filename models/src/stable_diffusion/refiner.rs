//! The presets of SDXL's refiner, which has only the second text encoder, and five time ids.

use serde_json::{Value, json};

use super::StableDiffusionConfig;
use crate::settings::preset;
use crate::{ClipTextConfig, UnetConfig};

impl StableDiffusionConfig {
    /// SDXL's refiner.
    pub fn sdxl_refiner() -> Self {
        Self::predicting_noise(vec![ClipTextConfig::vit_big_g()], unet(json!({})))
    }

    /// The structure of SDXL's refiner with 16 channels at most.
    pub fn sdxl_refiner_tiny() -> Self {
        let changes = json!({
            "block_out_channels": [8, 12, 16, 16], "layers_per_block": 1, "norm_num_groups": 4,
            "attention_head_dim": [2, 3, 4, 4], "transformer_layers_per_block": 1, "cross_attention_dim": 12,
            "addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 32, "sample_size": 16,
        });
        Self::predicting_noise(
            vec![ClipTextConfig::tiny(12, 3, 2, "gelu").with_projection(12)],
            unet(changes),
        )
    }
}

/// The published UNet with these `changes`.
fn unet(changes: Value) -> UnetConfig {
    let (down, up) = ("CrossAttnDownBlock2D", "CrossAttnUpBlock2D");
    let published = json!({
        "_class_name": "UNet2DConditionModel", "in_channels": 4, "out_channels": 4, "sample_size": 128,
        "down_block_types": ["DownBlock2D", down, down, "DownBlock2D"],
        "up_block_types": ["UpBlock2D", up, up, "UpBlock2D"],
        "block_out_channels": [384, 768, 1536, 1536], "layers_per_block": 2, "norm_num_groups": 32,
        "attention_head_dim": [6, 12, 24, 24], "transformer_layers_per_block": 4, "cross_attention_dim": 1280,
        "use_linear_projection": true, "addition_embed_type": "text_time", "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2560,
    });
    preset(published, changes, UnetConfig::parse)
}
