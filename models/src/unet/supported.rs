//! The values of a UNet's config that are refused.

use gradzoo_ops::files::{FileError, JsonFile};
use serde_json::json;

/// Every argument of diffusers' UNet that changes what it computes and that has one supported value.
///
/// `rank` is `2D` or `3D`, as in the names of the classes.
pub(super) fn refuse_unsupported(json: &JsonFile, rank: &str) -> Result<(), FileError> {
    let fixed = json!({
        "_class_name": format!("UNet{rank}ConditionModel"), "act_fn": "silu", "attention_type": "default",
        "mid_block_type": format!("UNetMidBlock{rank}CrossAttn"), "time_embedding_type": "positional",
        "resnet_time_scale_shift": "default", "flip_sin_to_cos": true, "freq_shift": 0, "dropout": 0,
        "conv_in_kernel": 3, "conv_out_kernel": 3, "downsample_padding": 1, "mid_block_scale_factor": 1,
        "resnet_out_scale_factor": 1, "center_input_sample": false, "class_embeddings_concat": false,
        "dual_cross_attention": false, "mid_block_only_cross_attention": false, "resnet_skip_time_act": false,
        "_landmark_net": false, "class_embed_type": null, "cross_attention_norm": null,
        "encoder_hid_dim": null, "encoder_hid_dim_type": null, "num_attention_heads": null,
        "num_class_embeds": null, "reverse_transformer_layers_per_block": null, "time_cond_proj_dim": null,
        "time_embedding_act_fn": null, "time_embedding_dim": null, "timestep_post_act": null,
    });
    json.only_as_in(&fixed)
}
