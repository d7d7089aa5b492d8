//! What a name says about a tensor that is no part of an adapter.

use gradzoo_common::single_file;
use gradzoo_verdicts::audit::facts::Role;
use gradzoo_verdicts::names::paths;

/// The endings of float tensors that no optimizer trains.
const BUFFERS: [&str; 17] = [
    "final_logits_bias",
    ".0._u",
    ".0._v",
    ".alpha",
    ".running_mean",
    ".running_var",
    ".pos_encoder.pe",
    ".inv_freq",
    "position_ids",
    ".masked_bias",
    ".attn_mask",
    "._extra_state",
    ".vera_A",
    ".vera_B",
    "pos_embed.pos_embed",
    "model_ema.decay",
    "scaled_fp8",
];
/// The marks and the tables of the schedule in a single file of Stable Diffusion.
const BESIDE_THE_MODELS: [&str; 9] = [
    "v_pred",
    "ztsnr",
    "betas",
    "alphas_cumprod",
    "posterior_",
    "logvar",
    "sigmas",
    "edm_",
    "denoiser.sigmas",
];
const HEADS: [&str; 14] = [
    "vocab_transform",
    "vocab_layer_norm",
    "vocab_projector",
    "classifier",
    "pre_classifier",
    "score",
    "head",
    "heads",
    "cls",
    "fc",
    "qa_outputs",
    "pooler",
    "regressor",
    "logits",
];
/// What textual inversion calls an embedding, if not by its token, such as `<cat>`.
const TOKENS: [&str; 3] = ["emb_params", "clip_l", "clip_g"];

pub(crate) const FIRST_ENCODER: &str = "the text encoder";
pub(crate) const SECOND_ENCODER: &str = "the second text encoder";

pub(crate) fn is_buffer(name: &str) -> bool {
    let name = name.strip_prefix("state_dict.").unwrap_or(name);
    let is_beside = |start: &&str| name.starts_with(start) && !name[start.len()..].contains('.');
    let is_schedule = BESIDE_THE_MODELS.iter().any(is_beside) || name.contains("alphas_cumprod");
    is_schedule || BUFFERS.iter().any(|ending| name.ends_with(ending))
}

/// Spectral norm updates two vectors in each forward pass. Weight norm's `weight_v` has no `weight_u` beside it.
pub(crate) fn is_of_spectral_norm(name: &str, has: impl Fn(&str) -> bool) -> bool {
    let Some(weight) = name.strip_suffix("_u").or(name.strip_suffix("_v")) else { return false };
    has(&format!("{weight}_orig"))
        || (weight.ends_with("weight") && has(&format!("{weight}_u")) && has(&format!("{weight}_v")))
}

pub(crate) fn role(name: &str) -> Role {
    let segments: Vec<_> = name.split('.').collect();
    if name.ends_with('>') || segments.last().is_some_and(|last| TOKENS.contains(last)) {
        return Role::Token;
    }
    let is_head = |segment: &&str| {
        HEADS.contains(segment) || segment.ends_with("_head") || segment.ends_with("_classifier")
    };
    // A layer inside a numbered block is no head, whatever it is called.
    if segments.iter().take_while(|segment| segment.parse::<usize>().is_err()).any(is_head) {
        return Role::Head;
    }
    let is_table = |segment: &&str| {
        ["embedding", "embeddings", "embed_tokens", "embed_positions"]
            .iter()
            .any(|end| segment.ends_with(end))
            || ["wte", "wpe", "shared"].contains(segment)
    };
    if segments.iter().rev().take(2).any(is_table) { Role::Table } else { Role::Weight }
}

/// Which part of a diffusion model a tensor is in, if its name tells.
pub(crate) fn component(name: &str) -> Option<&'static str> {
    let has =
        |wanted: &[&str]| paths(name).any(|path| wanted.contains(&path.rsplit('.').next().unwrap_or(path)));
    let in_single_file = single_file::ENCODERS.iter().find(|(prefix, ..)| name.contains(prefix));
    let has_blocks = has(&["down_blocks", "mid_block", "up_blocks"]);
    if has(&["text_encoder_2", "lora_te2"]) || in_single_file.is_some_and(|own| own.1 == "text_encoder_2") {
        Some(SECOND_ENCODER)
    } else if has(&["text_encoder", "text_model", "lora_te", "lora_te1"]) || in_single_file.is_some() {
        Some(FIRST_ENCODER)
    } else if has(&["vae", "first_stage_model", "quant_conv", "post_quant_conv"])
        || (has_blocks && has(&["encoder", "decoder"]))
    {
        Some("the VAE")
    } else if has(&["controlnet"]) || name.contains("double_blocks") || name.contains("single_blocks") {
        None
    } else {
        (has_blocks || has(&["unet", "lora_unet", "input_blocks", "middle_block", "output_blocks"]))
            .then_some("the UNet")
    }
}
