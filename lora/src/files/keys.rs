//! What the keys of an adapter file mean, and which layers they are for.

use std::collections::HashMap;

use gradzoo_common::OriginalNames;

use super::{PEFT_PREFIX, split_component};

/// What a tensor is to its layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Down,
    Up,
    Alpha,
}

const ENDINGS: [(&str, &str); 6] = [
    (".lora_A.weight", ".lora_B.weight"),
    (".lora_A.default.weight", ".lora_B.default.weight"),
    (".lora_down.weight", ".lora_up.weight"),
    (".lora.down.weight", ".lora.up.weight"),
    (".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"),
    ("_lora.down.weight", "_lora.up.weight"),
];

/// How the keys of other methods give themselves away.
const FOREIGN: [(&str, &str); 10] = [
    (".hada_", "LoHa"),
    (".lokr_", "LoKr"),
    (".dora_scale", "DoRA"),
    (".lora_magnitude_vector", "DoRA"),
    (".lora_mid", "LoCon with a `lora_mid` core"),
    (".oft_", "OFT"),
    (".ia3_", "IA3"),
    (".on_input", "IA3"),
    (".lora_embedding_", "an adapter on an embedding"),
    (".diff", "a full difference of weights"),
];

const PREFIXES: [(&str, &str); 7] = [
    ("lora_unet_", "unet."),
    ("lora_te_", "text_encoder."),
    ("lora_te1_", "text_encoder."),
    ("lora_te2_", "text_encoder_2."),
    ("diffusion_model.", "unet."),
    ("unet.unet.", "unet."),
    ("lora_", ""),
];

/// The name of the method that the key belongs to, if that is not plain LoRA.
pub(super) fn foreign(key: &str) -> Option<&'static str> {
    let is_plain =
        ENDINGS.iter().any(|(down, up)| key.ends_with(down) || key.ends_with(up)) || key.ends_with(".alpha");
    FOREIGN.iter().find(|(mark, _)| !is_plain && key.contains(mark)).map(|(_, name)| *name)
}

/// The key's name for its layer, and its part.
pub(super) fn parse(key: &str) -> Option<(String, Part)> {
    let mut endings = ENDINGS
        .iter()
        .flat_map(|(down, up)| [(*down, Part::Down), (*up, Part::Up)])
        .chain([(".alpha", Part::Alpha)]);
    let (stem, ending, part) =
        endings.find_map(|(ending, part)| Some((key.strip_suffix(ending)?, ending, part)))?;
    let stem = stem.replacen(PEFT_PREFIX, "", 1);
    if !ending.starts_with("_lora") {
        return Some((stem, part));
    }
    // The oldest diffusers files have the adapters on attention processors, with the UNet's names in CLIP too.
    let (module, projection) = stem.rsplit_once(".to_")?;
    let stem = match (module.strip_suffix(".processor").unwrap_or(module), projection) {
        (module, _) if module.ends_with("self_attn") => format!("{module}.{projection}_proj"),
        (module, "out") => format!("{module}.to_out.0"),
        (module, _) => format!("{module}.to_{projection}"),
    };
    Some((stem, part))
}

/// All the names that a model's layers go by.
pub(super) struct Directory {
    /// None where a name would fit two layers.
    layers: HashMap<String, Option<usize>>,
    /// What a name without a component may be in.
    implied: &'static [&'static str],
}

impl Directory {
    pub(super) fn new(paths: &[&str]) -> Self {
        let (original, mut layers) = (original_names(paths.iter().copied()), HashMap::new());
        for (index, path) in paths.iter().enumerate() {
            let mut names = vec![path.to_string(), path.replacen("text_model.", "", 1)];
            names.extend(match split_component(path) {
                (Some("unet"), within) => original.of(within).map(|name| format!("unet.{name}")),
                _ => None,
            });
            for name in names.iter().map(|name| name.replace('.', "_")) {
                layers
                    .entry(name)
                    .and_modify(|other: &mut Option<usize>| *other = other.filter(|&other| other == index))
                    .or_insert(Some(index));
            }
        }
        layers.extend(paths.iter().enumerate().map(|(index, path)| (path.to_string(), Some(index))));
        let has_two_encoders = paths.iter().any(|path| path.starts_with("text_encoder_2."));
        Self { layers, implied: if has_two_encoders { &["unet"] } else { &["unet", "text_encoder"] } }
    }

    /// The index of the layer that `stem` names, in a file that is about `component` or about all.
    pub(super) fn find(&self, stem: &str, component: &str) -> Option<usize> {
        let renamed =
            PREFIXES.iter().find_map(|(theirs, ours)| Some(format!("{ours}{}", stem.strip_prefix(theirs)?)));
        let renamed = renamed.as_deref().unwrap_or(stem);
        let mut names = vec![stem.to_owned(), renamed.to_owned()];
        names.extend(self.implied.iter().map(|component| format!("{component}.{stem}")));
        // The model may be that component alone.
        names.extend(
            renamed
                .strip_prefix(if component.is_empty() { "unet" } else { component })
                .and_then(|rest| Some(rest.strip_prefix('.')?.to_owned())),
        );
        names
            .iter()
            .find_map(|name| *self.layers.get(name).or_else(|| self.layers.get(&name.replace('.', "_")))?)
    }
}

pub(super) fn original_names<'a>(paths: impl Iterator<Item = &'a str>) -> OriginalNames {
    OriginalNames::of_unet(paths.filter_map(|path| path.strip_prefix("unet.")))
}
