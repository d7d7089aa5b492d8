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
    Magnitude,
}

const ENDINGS: [(&str, &str); 5] = [
    (".lora_A.weight", ".lora_B.weight"),
    (".lora_down.weight", ".lora_up.weight"),
    (".lora.down.weight", ".lora.up.weight"),
    (".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"),
    ("_lora.down.weight", "_lora.up.weight"),
];

/// How the keys of other methods give themselves away.
const FOREIGN: [(&str, &str); 8] = [
    (".hada_", "LoHa"),
    (".lokr_", "LoKr"),
    (".lora_mid", "LoCon with a `lora_mid` core"),
    (".oft_", "OFT"),
    (".ia3_", "IA3"),
    (".on_input", "IA3"),
    (".lora_embedding_", "an adapter on an embedding"),
    (".diff", "a full difference of weights"),
];

/// What kohya's form calls DoRA's magnitude.
pub(super) const DORA_SCALE: &str = ".dora_scale";

/// Where a web UI keeps the embeddings that go with an adapter.
pub(super) const BUNDLED: &str = "bundle_emb.";

const PREFIXES: [(&str, &str); 7] = [
    ("lora_unet_", "unet."),
    ("lora_te_", "text_encoder."),
    ("lora_te1_", "text_encoder."),
    ("lora_te2_", "text_encoder_2."),
    ("diffusion_model.", "unet."),
    ("unet.unet.", "unet."),
    ("lora_", ""),
];

/// The name of the method that the key belongs to, if that is neither LoRA nor DoRA.
pub(super) fn foreign(key: &str) -> Option<&'static str> {
    let is_plain = parse(key).is_some() || key.starts_with(BUNDLED);
    FOREIGN.iter().find(|(mark, _)| !is_plain && key.contains(mark)).map(|(_, name)| *name)
}

pub(super) fn is_magnitude(key: &str) -> bool {
    matches!(parse(key), Some((_, Part::Magnitude)))
}

/// The key's name for its layer, and its part.
pub(super) fn parse(key: &str) -> Option<(String, Part)> {
    // A state dict has the adapter's own name after each factor's, such as `default`.
    let key = match key.rsplitn(4, '.').collect::<Vec<_>>()[..] {
        ["weight", _, factor @ ("lora_A" | "lora_B"), stem] => format!("{stem}.{factor}.weight"),
        _ => match key.split_once(".lora_magnitude_vector") {
            Some((stem, rest)) if rest.is_empty() || rest.starts_with('.') => format!("{stem}{DORA_SCALE}"),
            _ => key.to_owned(),
        },
    };
    let mut endings = ENDINGS
        .iter()
        .flat_map(|(down, up)| [(*down, Part::Down), (*up, Part::Up)])
        .chain([(".alpha", Part::Alpha), (DORA_SCALE, Part::Magnitude)]);
    let (stem, ending, part) =
        endings.find_map(|(ending, part)| Some((key.strip_suffix(ending)?, ending, part)))?;
    let stem = stem.replacen(PEFT_PREFIX, "", 1).replacen("base_model_model_", "", 1);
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
        let alone = lone_component(paths.iter().copied());
        let qualified: Vec<_> = paths.iter().map(|path| qualified(alone, path)).collect();
        let (original, mut layers) = (original_names(qualified.iter().map(String::as_str)), HashMap::new());
        for (index, (path, whole)) in paths.iter().zip(&qualified).enumerate() {
            let mut names = vec![path.to_string(), path.replacen("text_model.", "", 1)];
            names.extend([whole.clone(), whole.replacen("text_model.", "", 1)]);
            if let (Some("unet"), within) = split_component(whole) {
                names.extend(original.of(within).map(|name| format!("unet.{name}")));
            }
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
        let renamed = with_our_prefix(stem);
        let mut names = vec![stem.to_owned(), renamed.clone()];
        for component in self.implied {
            names.extend([format!("{component}.{stem}"), format!("{component}.{renamed}")]);
        }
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

fn with_our_prefix(stem: &str) -> String {
    let renamed =
        PREFIXES.iter().find_map(|(theirs, ours)| Some(format!("{ours}{}", stem.strip_prefix(theirs)?)));
    renamed.unwrap_or_else(|| stem.to_owned())
}

/// The text encoder that a key's name for its layer begins with, if it does.
pub(super) fn text_encoder_of(stem: &str) -> Option<&'static str> {
    let renamed = with_our_prefix(stem);
    ["text_encoder", "text_encoder_2"].into_iter().find(|name| split_component(&renamed).0 == Some(name))
}

/// What a model with these layers is in a pipeline, if it is one of its components alone.
pub(super) fn lone_component<'a>(layers: impl Iterator<Item = &'a str> + Clone) -> Option<&'static str> {
    let has = |wanted: &str| layers.clone().any(|layer| layer == wanted);
    if has("conv_in") && has("time_embedding.linear_1") {
        Some("unet")
    } else if has("text_model.encoder.layers.0.self_attn.q_proj") {
        Some(if has("text_projection") { "text_encoder_2" } else { "text_encoder" })
    } else {
        None
    }
}

/// The path that a layer has in a pipeline, if its model is this `component` [alone](lone_component).
pub(super) fn qualified(component: Option<&str>, path: &str) -> String {
    component.map_or_else(|| path.to_owned(), |component| format!("{component}.{path}"))
}
