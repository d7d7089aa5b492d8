//! Layers that an architecture has and its loss does not read.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use crate::folder;
use crate::model::Model;
use crate::roles::{self, FIRST_ENCODER, SECOND_ENCODER};
use crate::weight::Weight;

const COMPONENT_FOLDERS: [&str; 4] = ["unet", "transformer", "text_encoder", "text_encoder_2"];
/// Flux and SD3 have two text encoders too, but read the pooled output of the first.
const OF_TRANSFORMERS: [&str; 7] = [
    "double_blocks",
    "single_blocks",
    "joint_blocks",
    "single_transformer",
    "add_q_proj",
    "lora_te3",
    "lora_transformer",
];
/// The width and the last layer of CLIP ViT-L, and the last layer of OpenCLIP bigG.
const CLIP_L: (usize, usize) = (768, 11);
const LAST_OF_BIG_G: usize = 31;
/// The width and the last joint block of SD3 Medium, SD3.5 Large and Qwen-Image, which is as wide as Flux.
const JOINT_MODELS: [(usize, usize); 3] = [(1536, 23), (2432, 37), (3072, 59)];

/// The tensors of one pipeline: a file, or the folders of its components.
struct Pipeline<'a> {
    model: &'a Model,
    place: PathBuf,
    /// Each with its name, in which underscores stand for dots.
    tensors: Vec<(String, &'a Weight)>,
}

/// For the name of each such tensor, which layers it is among.
pub(crate) fn find(model: &Model) -> HashMap<&str, String> {
    let places: Vec<_> = model.files.iter().map(|file| place_of(&file.path)).collect();
    let mut pipelines: BTreeMap<&Path, Vec<_>> = BTreeMap::new();
    for weight in model.weights.values() {
        pipelines.entry(&places[weight.file]).or_default().push((weight.name.replace('.', "_"), weight));
    }
    let mut found = HashMap::new();
    for (place, tensors) in pipelines {
        let pipeline = Pipeline { model, place: place.to_owned(), tensors };
        for (layers, weights) in
            [pipeline.end_of_first_encoder(), pipeline.last_text_queries()].into_iter().flatten()
        {
            found.extend(weights.into_iter().map(|weight| (weight.name.as_str(), layers.to_owned())));
        }
    }
    found
}

fn place_of(file: &Path) -> PathBuf {
    match file.parent().filter(|folder| COMPONENT_FOLDERS.iter().any(|name| folder.ends_with(name))) {
        Some(component) => component.with_file_name(""),
        None => folder::family(file),
    }
}

/// The number that follows `marker`.
fn number_after(name: &str, marker: &str) -> Option<usize> {
    name.split_once(marker)?.1.split('_').next()?.parse().ok()
}

impl<'a> Pipeline<'a> {
    fn has(&self, parts: &[&str]) -> bool {
        self.tensors.iter().any(|(name, _)| parts.iter().any(|part| name.contains(part)))
    }

    fn metadata(&self, key: &str) -> Option<&'a str> {
        self.model.files[self.tensors.first()?.1.file].metadata.get(key).map(String::as_str)
    }

    fn encoder(&self, which: &str) -> Vec<&(String, &'a Weight)> {
        let folder = if which == FIRST_ENCODER { "text_encoder" } else { "text_encoder_2" };
        let is_in_it = |weight: &Weight| match self.model.files[weight.file].path.parent() {
            Some(own) if own.ends_with("text_encoder") || own.ends_with("text_encoder_2") => {
                own.ends_with(folder)
            }
            _ => roles::component(&weight.name) == Some(which),
        };
        self.tensors.iter().filter(|(_, weight)| is_in_it(weight)).collect()
    }

    fn is_sdxl(&self) -> bool {
        let is_transformer = self.has(&OF_TRANSFORMERS)
            || self.tensors.iter().any(|(_, weight)| weight.stored.name().starts_with("transformer."))
            || self.place.join("transformer").is_dir();
        let is_marked =
            self.metadata("ss_base_model_version").is_some_and(|version| version.starts_with("sdxl"));
        let has_its_parts = self.has(&[
            "lora_te1_",
            "lora_te2_",
            "text_encoder_2_",
            "conditioner_embedders_1_",
            "add_embedding",
        ]);
        !is_transformer && (is_marked || has_its_parts || self.place.join("text_encoder_2").is_dir())
    }

    /// SDXL reads the first encoder before its last layer, as does a kohya run with `--clip_skip`.
    fn end_of_first_encoder(&self) -> Option<(&'static str, Vec<&'a Weight>)> {
        let (layers, skipped, skips_the_norm) = if self.is_sdxl() {
            ("the last layer of SDXL's first text encoder", 1, true)
        } else {
            let clip_skip: usize = self.metadata("ss_clip_skip")?.parse().ok()?;
            ("the layers that `clip_skip` leaves out", clip_skip.checked_sub(1)?, false)
        };
        let layer = |name: &str| number_after(name, "encoder_layers_");
        let last_of = |which| self.encoder(which).iter().filter_map(|(name, _)| layer(name)).max();
        let first = self.encoder(FIRST_ENCODER);
        // An adapter need not have the last layer. Where the encoders are the published ones, it is known.
        let is_published = last_of(SECOND_ENCODER) == Some(LAST_OF_BIG_G)
            || first.iter().any(|(_, weight)| weight.shape.contains(&CLIP_L.0));
        let last = if is_published { CLIP_L.1 } else { last_of(FIRST_ENCODER).filter(|&last| last > 0)? };
        let is_unread = |name: &str| match layer(name) {
            Some(own) => own <= last && last - own < skipped,
            None => skips_the_norm && name.contains("final_layer_norm"),
        };
        Some((
            layers,
            first.into_iter().filter(|(name, _)| is_unread(name)).map(|(_, weight)| *weight).collect(),
        ))
    }

    /// The last joint block of SD3 drops the text's output, so nothing depends on the text's queries.
    fn last_text_queries(&self) -> Option<(&'static str, Vec<&'a Weight>)> {
        if !self.has(&["add_q_proj"]) || self.has(&["single_transformer_blocks"]) {
            return None;
        }
        let block = |name: &str| number_after(name, "transformer_blocks_");
        let queries = self.tensors.iter().filter(|(name, _)| name.contains("add_q_proj"));
        let width = queries.flat_map(|(_, weight)| &weight.shape).max()?;
        let last = match JOINT_MODELS.iter().find(|(own, _)| own == width) {
            Some(&(_, last)) => last,
            None => self.tensors.iter().filter_map(|(name, _)| block(name)).max()?,
        };
        let in_last = |parts: &[&str]| {
            let is_one =
                |name: &str| block(name) == Some(last) && parts.iter().any(|part| name.contains(part));
            Vec::from_iter(self.tensors.iter().filter(|(name, _)| is_one(name)).map(|(_, weight)| *weight))
        };
        // Qwen-Image keeps the layers for that output. In any other model that has them, a later block reads it.
        if self.has(&["txt_mlp", "img_mlp"]) || last == JOINT_MODELS[2].1 {
            let parts = ["add_q_proj", "norm_added_q", "to_add_out", "txt_mlp"];
            return Some(("the text's output of the last joint block", in_last(&parts)));
        }
        let has_an_output = !in_last(&["to_add_out", "ff_context"]).is_empty();
        (!has_an_output)
            .then(|| ("the text's queries in SD3's last block", in_last(&["add_q_proj", "norm_added_q"])))
    }
}
