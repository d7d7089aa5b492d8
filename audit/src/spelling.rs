//! One spelling for the names that the same tensor has in different libraries and versions.

use gradzoo_common::OriginalNames;
use gradzoo_common::single_file::{self, ENCODERS, UNET, VAE};

use crate::model::Model;
use crate::weight::Weight;

/// Segments that DDP, FSDP, `torch.compile`, Lightning, PEFT and transformers 4 put into names.
const WRAPPERS: [&str; 8] = [
    "module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "state_dict",
    "model_state_dict",
    "base_layer",
    "text_model",
];
/// PEFT's wrappers of several segments, and PyTorch's newer names for the two parts of weight norm.
const SPELLINGS: [(&str, &str); 4] = [
    ("base_model.model.", ""),
    ("modules_to_save.default.", ""),
    ("parametrizations.weight.original0", "weight_g"),
    ("parametrizations.weight.original1", "weight_v"),
];
/// The VAE's attention in early diffusers.
const OLD_ATTENTION: [(&str, &str); 4] = [
    ("attentions.0.query.", "attentions.0.to_q."),
    ("attentions.0.key.", "attentions.0.to_k."),
    ("attentions.0.value.", "attentions.0.to_v."),
    ("attentions.0.proj_attn.", "attentions.0.to_out.0."),
];

/// A name without its wrappers, and with today's words.
pub(crate) fn plain(name: &str) -> String {
    let name = SPELLINGS.iter().fold(name.to_owned(), |name, (old, new)| name.replacen(old, new, 1));
    let mut segments: Vec<_> = name.split('.').filter(|segment| !WRAPPERS.contains(segment)).collect();
    match segments.last_mut() {
        Some(last @ &mut "gamma") => *last = "weight",
        Some(last @ &mut "beta") => *last = "bias",
        _ => {}
    }
    OLD_ATTENTION.iter().fold(segments.join("."), |name, (old, new)| name.replacen(old, new, 1))
}

/// Names under which a single file of Stable Diffusion and a diffusers folder agree: the original's for the UNet and
/// the VAE, and transformers' for the text encoders.
pub(crate) struct Shared {
    unet: OriginalNames,
    vae_levels: usize,
}

impl Shared {
    pub(crate) fn of(model: &Model) -> Self {
        let names: Vec<_> = model.weights.keys().map(|name| plain(name)).collect();
        let unet =
            OriginalNames::of_unet(names.iter().map(|name| name.strip_prefix("unet.").unwrap_or(name)));
        let is_level =
            |name: &&String| name.contains("decoder.up_blocks.") && name.ends_with("resnets.0.conv1.bias");
        Self { unet, vae_levels: names.iter().filter(is_level).count() }
    }

    pub(crate) fn name(&self, name: &str) -> String {
        let name = plain(name);
        if let Some(rest) = name.strip_prefix(UNET).or(name.strip_prefix(VAE)) {
            return rest.to_owned();
        }
        for (prefix, component, is_open_clip) in ENCODERS {
            let Some(rest) = name.strip_prefix(prefix) else { continue };
            let rest = if is_open_clip { plain(&single_file::from_open_clip(rest)) } else { rest.to_owned() };
            let ending = if rest == "text_projection" { ".weight" } else { "" };
            return format!("{component}.{rest}{ending}");
        }
        if let Some(original) = self.unet.of(name.strip_prefix("unet.").unwrap_or(&name)) {
            return original;
        }
        let in_vae = name.strip_prefix("vae.").unwrap_or(&name);
        if self.vae_levels > 0
            && ["encoder.", "decoder.", "quant_conv.", "post_quant_conv."]
                .iter()
                .any(|start| in_vae.starts_with(start))
        {
            return single_file::original_in_vae(in_vae, self.vae_levels);
        }
        name
    }
}

/// A tensor in the layout that its shared name has. OpenCLIP's projection is stored as `[in, out]`.
pub(crate) fn laid_out(weight: Weight) -> Weight {
    if weight.name.ends_with(".model.text_projection") { weight.transposed() } else { weight }
}
