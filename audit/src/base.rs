//! The weights of a base model that adapters apply to.

use std::collections::HashMap;

use gradzoo_common::single_file::UNET;

use crate::adapters;
use crate::model::Model;
use crate::spelling::{self, Shared};
use crate::unet::DiffusersNames;
use crate::weight::Weight;

/// What adapter files call a component, and what a folder calls it, with underscores for dots.
const COMPONENTS: [(&str, &str); 9] = [
    ("lora_unet_", "unet_"),
    ("lora_te2_", "text_encoder_2_"),
    ("lora_te1_", "text_encoder_"),
    ("lora_te_", "text_encoder_"),
    ("lora_transformer_", "transformer_"),
    ("unet_", "unet_"),
    ("text_encoder_2_", "text_encoder_2_"),
    ("text_encoder_", "text_encoder_"),
    ("transformer_", "transformer_"),
];

/// A model's layers by their names with underscores for dots, which is all that a kohya file keeps.
pub(crate) struct Layers<'a>(HashMap<String, &'a Weight>);

/// Whether `adapted` has adapters, most of them without the weights that they adapt, and `base` has no adapters.
/// PEFT saves an adapted embedding beside its adapter.
pub(crate) fn is_base_of(base: &Model, adapted: &Model) -> bool {
    let (groups, own) = (adapters::groups(adapted), Layers::of(adapted));
    let bare = groups.iter().filter(|group| own.get(group.layer).is_none()).count();
    2 * bare > groups.len() && adapters::groups(base).is_empty()
}

impl<'a> Layers<'a> {
    pub(crate) fn of(model: &'a Model) -> Self {
        let (shared, mut layers) = (Shared::of(model), HashMap::new());
        let in_unet = |name: &'a String| Some(name.split_once(UNET)?.1);
        let diffusers = DiffusersNames::of_unet(model.weights.keys().filter_map(in_unet));
        for (name, weight) in &model.weights {
            let in_folder =
                in_unet(name).and_then(|name| diffusers.of(name)).map(|name| format!("unet.{name}"));
            for name in [spelling::plain(name), shared.name(name)].into_iter().chain(in_folder) {
                if let Some(layer) = name.strip_suffix(".weight") {
                    layers.insert(layer.replace('.', "_"), weight);
                }
            }
        }
        Self(layers)
    }

    /// The weight of a layer, as an adapter's file names it.
    pub(crate) fn get(&self, layer: &str) -> Option<&'a Weight> {
        let layer = spelling::plain(layer).replace(".processor.", ".").replace("to_out_lora", "to_out.0");
        let endings = [".lora_linear_layer", ".lora", "_lora"];
        let layer = endings.iter().find_map(|ending| layer.strip_suffix(ending)).unwrap_or(&layer);
        // The folders and the file that a name begins with are no part of it.
        let starts = [0].into_iter().chain(layer.match_indices('.').map(|(dot, _)| dot + 1)).take(3);
        for start in starts {
            let flat = layer[start..].replace('.', "_").replace("_text_model_", "_");
            let component =
                COMPONENTS.iter().find_map(|(own, folder)| Some((*folder, flat.strip_prefix(own)?)));
            let names = match component {
                Some((folder, rest)) => vec![format!("{folder}{rest}"), rest.to_owned(), flat.clone()],
                None => vec![flat.clone(), format!("unet_{flat}"), format!("text_encoder_{flat}")],
            };
            if let Some(weight) = names.iter().find_map(|name| self.0.get(name)) {
                return Some(weight);
            }
            if component.is_some() {
                break;
            }
        }
        None
    }
}
