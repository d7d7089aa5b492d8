//! The names of the parts of adapters, in PEFT, diffusers, kohya's scripts and LyCORIS.

use gradzoo_verdicts::audit::facts::Role::{self, Factor, StartsAtOne, StartsAtZero};

pub(crate) const LORA: &str = "LoRA";
pub(crate) const LOHA: &str = "LoHa";
pub(crate) const LOKR: &str = "LoKr";
pub(crate) const VERA: &str = "VeRA";

/// A segment of a name, its method, the part that it is, and its role.
///
/// Libraries differ in which factor of a LoHa or a LoKr they start at zero, so each counts as that one.
const PARTS: [(&str, &str, &str, Role); 43] = [
    ("lora_A", LORA, "down", Factor),
    ("lora_down", LORA, "down", Factor),
    ("lora_B", LORA, "up", StartsAtZero),
    ("lora_up", LORA, "up", StartsAtZero),
    ("lora_mid", LORA, "mid", Factor),
    ("lora_E", LORA, "singular values", StartsAtZero),
    ("lora_embedding_A", LORA, "down", StartsAtZero),
    ("lora_embedding_B", LORA, "up", Factor),
    ("lora_magnitude_vector", LORA, "magnitude", Factor),
    ("dora_scale", LORA, "magnitude", Factor),
    ("lora_a", LORA, "up", Factor),
    ("lora_b", LORA, "down", StartsAtZero),
    ("hada_w1_a", LOHA, "w1_a", StartsAtZero),
    ("hada_w1_b", LOHA, "w1_b", StartsAtZero),
    ("hada_w2_a", LOHA, "w2_a", StartsAtZero),
    ("hada_w2_b", LOHA, "w2_b", StartsAtZero),
    ("hada_t1", LOHA, "mid", Factor),
    ("hada_t2", LOHA, "t2", Factor),
    ("lokr_w1", LOKR, "w1", StartsAtZero),
    ("lokr_w1_a", LOKR, "w1_a", StartsAtZero),
    ("lokr_w1_b", LOKR, "w1_b", StartsAtZero),
    ("lokr_w2", LOKR, "w2", StartsAtZero),
    ("lokr_w2_a", LOKR, "w2_a", StartsAtZero),
    ("lokr_w2_b", LOKR, "w2_b", StartsAtZero),
    ("lokr_t2", LOKR, "mid", Factor),
    ("vera_lambda_b", VERA, "b", StartsAtZero),
    ("vera_lambda_d", VERA, "d", Factor),
    ("oft_r", "OFT", "rotation", StartsAtZero),
    ("oft_R", "OFT", "rotation", StartsAtZero),
    ("oft_blocks", "OFT", "rotation", StartsAtZero),
    ("oft_diag", "OFT", "rotation", StartsAtZero),
    ("boft_R", "BOFT", "rotation", StartsAtZero),
    ("ia3_l", "IA3", "gains", StartsAtOne),
    ("fourierft_spectrum", "FourierFT", "spectrum", StartsAtZero),
    ("waveft_spectrum", "WaveFT", "spectrum", StartsAtZero),
    ("bone_block", "Bone", "block", StartsAtZero),
    ("miss_block", "MiSS", "block", StartsAtZero),
    ("shira_weight", "SHiRA", "weight", StartsAtZero),
    ("randlora_lambda", "RandLoRA", "lambda", StartsAtZero),
    ("road_theta", "RoAd", "angles", StartsAtZero),
    ("delora_B", "DeLoRA", "up", StartsAtZero),
    ("gralora_B", "GraLoRA", "up", StartsAtZero),
    ("adaption_gate", "LLaMA-Adapter", "gate", StartsAtZero),
];

/// A tensor's place in an adapter.
pub(crate) struct Part<'a> {
    pub(crate) layer: &'a str,
    /// PEFT's name for one of several adapters on a layer. It is mostly empty.
    pub(crate) adapter: &'a str,
    pub(crate) method: &'static str,
    pub(crate) part: &'static str,
    pub(crate) role: Role,
}

pub(crate) fn part(name: &str) -> Option<Part<'_>> {
    if name.ends_with(".bias") {
        return None;
    }
    let (mut start, mut previous) = (0_usize, "");
    for segment in name.split('.') {
        // Older diffusers has `lora.up`, `to_q_lora.up` and `lora_linear_layer.up`.
        let is_last = matches!(&name[start + segment.len()..], ".weight");
        let known = match segment {
            "up" if is_last && previous.contains("lora") => "lora_up",
            "down" if is_last && previous.contains("lora") => "lora_down",
            _ => segment,
        };
        if let Some(&(_, method, part, role)) = PARTS.iter().find(|own| own.0 == known) {
            let rest = &name[start + segment.len()..];
            let (layer, adapter) =
                (&name[..start.saturating_sub(1)], rest.strip_suffix(".weight").unwrap_or(rest));
            return Some(Part { layer, adapter, method, part, role });
        }
        (start, previous) = (start + segment.len() + 1, segment);
    }
    None
}
