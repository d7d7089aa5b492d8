//! The names in a checkpoint that has all components of Stable Diffusion in one file.
//!
//! Those of the UNet depend on its shape: see [`OriginalNames`](crate::OriginalNames).

/// The prefix of the UNet's tensors.
pub const UNET: &str = "model.diffusion_model.";
/// The prefix of the VAE's tensors.
pub const VAE: &str = "first_stage_model.";
/// Each text encoder's prefix, its component, and whether it has OpenCLIP's layout.
pub const ENCODERS: [(&str, &str, bool); 5] = [
    ("cond_stage_model.transformer.", "text_encoder", false),
    ("cond_stage_model.model.", "text_encoder", true),
    ("conditioner.embedders.0.transformer.", "text_encoder", false),
    ("conditioner.embedders.1.model.", "text_encoder_2", true),
    ("conditioner.embedders.0.model.", "text_encoder_2", true),
];

const OPEN_CLIP: [(&str, &str); 11] = [
    ("token_embedding.", "text_model.embeddings.token_embedding."),
    ("positional_embedding", "text_model.embeddings.position_embedding.weight"),
    ("ln_final.", "text_model.final_layer_norm."),
    ("transformer.text_model.", "text_model."),
    ("transformer.resblocks.", "text_model.encoder.layers."),
    (".ln_1.", ".layer_norm1."),
    (".ln_2.", ".layer_norm2."),
    (".c_fc.", ".fc1."),
    (".c_proj.", ".fc2."),
    (".attn.in_proj_", ".self_attn.qkv_proj."),
    (".attn.", ".self_attn."),
];
const IN_VAE: [(&str, &str); 15] = [
    (".down_blocks.", ".down."),
    (".mid_block.resnets.0.", ".mid.block_1."),
    (".mid_block.resnets.1.", ".mid.block_2."),
    (".mid_block.attentions.0.", ".mid.attn_1."),
    (".resnets.", ".block."),
    (".downsamplers.0.", ".downsample."),
    (".upsamplers.0.", ".upsample."),
    (".conv_norm_out.", ".norm_out."),
    (".conv_shortcut.", ".nin_shortcut."),
    (".group_norm.", ".norm."),
    (".to_q.", ".q."),
    (".to_k.", ".k."),
    (".to_v.", ".v."),
    (".to_out.0.", ".proj_out."),
    (".up_blocks.", ".up."),
];

/// The name that transformers gives a tensor of OpenCLIP's. The fused projection becomes `qkv_proj`.
pub fn from_open_clip(name: &str) -> String {
    OPEN_CLIP.iter().fold(name.to_owned(), |name, (theirs, ours)| name.replacen(theirs, ours, 1))
}

/// The original's name for a tensor of diffusers' VAE, whose decoder has this many `levels`.
///
/// The original counts the decoder's levels from the finest, as it does the encoder's.
pub fn original_in_vae(name: &str, levels: usize) -> String {
    let name = IN_VAE.iter().fold(name.to_owned(), |name, (ours, theirs)| name.replacen(ours, theirs, 1));
    let level = name.strip_prefix("decoder.up.").and_then(|rest| rest.split_once('.'));
    match level.and_then(|(level, rest)| Some((level.parse::<usize>().ok()?, rest))) {
        Some((level, rest)) if level < levels => format!("decoder.up.{}.{rest}", levels - 1 - level),
        _ => name,
    }
}
