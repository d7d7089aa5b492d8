//! Which files of a repository are worth their download. One of SD 1.5 has the same weights six times.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use super::names::{is_plain_name, some_of};

pub(super) const MODEL_INDEX: &str = "model_index.json";
pub(super) const NETWORKS: [&str; 4] = ["unet", "vae", "text_encoder", "text_encoder_2"];
pub(super) const TOKENIZERS: [&str; 2] = ["tokenizer", "tokenizer_2"];
pub(super) const SCHEDULER: &str = "scheduler";

const CONFIGS: [&str; 9] = [
    "config.json",
    "scheduler_config.json",
    "added_tokens.json",
    "merges.txt",
    "preprocessor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
];

/// The stems and endings of weights, the preferred first.
const FORMATS: [(&str, &str); 4] = [
    ("diffusion_pytorch_model", "safetensors"),
    ("model", "safetensors"),
    ("diffusion_pytorch_model", "bin"),
    ("pytorch_model", "bin"),
];

/// What the caller asks of a repository.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub(super) with_weights: bool,
    pub(super) variant: Option<&'a str>,
}

/// The files that gradzoo reads, by their paths in the repository.
pub(super) struct Selection {
    /// The configs and the tokenizers.
    pub(super) configs: Vec<String>,
    pub(super) weights: Vec<Weights>,
}

/// One component's weights.
pub(super) struct Weights {
    /// The component's folder, which is empty for the top of the repository.
    pub(super) folder: &'static str,
    /// The file that has them all, or the index of their shards.
    pub(super) path: String,
    pub(super) variant: Option<String>,
}

impl Selection {
    /// Chooses among the `listed` paths. The error says what the repository has instead.
    ///
    /// The chosen paths are made of names that are known here, so a listing cannot slip in one that climbs.
    pub(super) fn new(listed: &BTreeSet<String>, wanted: Wanted<'_>) -> Result<Self, String> {
        let mut selection = Self { configs: Vec::new(), weights: Vec::new() };
        let mut folders = Vec::from_iter(NETWORKS.into_iter().chain(TOKENIZERS).chain([SCHEDULER]));
        if listed.contains(MODEL_INDEX) {
            selection.configs.push(MODEL_INDEX.to_owned());
        } else {
            // It may be the repository of a single VAE or tokenizer.
            folders.push("");
        }
        for folder in folders {
            let configs = CONFIGS.map(|name| path_in(folder, name));
            selection.configs.extend(configs.into_iter().filter(|path| listed.contains(path)));
            if wanted.with_weights && listed.contains(&path_in(folder, "config.json")) {
                selection.weights.extend(Weights::choose(listed, folder, wanted.variant));
            }
        }

        if selection.configs.is_empty() || (wanted.with_weights && selection.weights.is_empty()) {
            return Err(describe_other_files(listed, &selection, wanted));
        }
        if wanted.with_weights
            && let Some(variant) = wanted.variant
            && !selection.weights.iter().any(|weights| weights.variant.as_deref() == Some(variant))
        {
            return Err(format!("no weights of the variant `{variant}`"));
        }
        Ok(selection)
    }

    /// All of it but the shards, which only their index names.
    pub(super) fn paths(&self) -> impl Iterator<Item = &String> {
        self.configs.iter().chain(self.weights.iter().map(|weights| &weights.path))
    }
}

impl Weights {
    /// The variant that is asked for, else the plain weights, else those in half precision.
    fn choose(listed: &BTreeSet<String>, folder: &'static str, asked: Option<&str>) -> Option<Self> {
        for variant in [asked, None, Some("fp16"), Some("bf16")] {
            let mark = variant.map(|variant| format!(".{variant}")).unwrap_or_default();
            for (stem, ending) in FORMATS {
                let names = [
                    format!("{stem}{mark}.{ending}"),
                    format!("{stem}.{ending}.index{mark}.json"),
                    format!("{stem}{mark}.{ending}.index.json"),
                    format!("{stem}.{ending}{mark}.index.json"),
                ];
                let mut paths = names.iter().map(|name| path_in(folder, name));
                if let Some(path) = paths.find(|path| listed.contains(path)) {
                    return Some(Self { folder, path, variant: variant.map(str::to_owned) });
                }
            }
        }
        None
    }

    /// The paths that the index in this snapshot names. Weights in one file have none.
    pub(super) fn shards(&self, snapshot: &Path) -> Result<Vec<String>, String> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        let path = &self.path;
        if !path.ends_with(".json") {
            return Ok(Vec::new());
        }
        let bytes = std::fs::read(snapshot.join(path))
            .map_err(|error| format!("a `{path}` that cannot be read: {error}"))?;
        let index: Index = serde_json::from_slice(&bytes)
            .map_err(|error| format!("a `{path}` that is no index of shards: {error}"))?;
        let mut shards = Vec::new();
        for name in BTreeSet::from_iter(index.weight_map.into_values()) {
            if !is_plain_name(&name) {
                let name = some_of(&[name]);
                return Err(format!("a `{path}` whose shard {name} is no plain name in its own folder"));
            }
            shards.push(path_in(self.folder, &name));
        }
        Ok(shards)
    }
}

pub(super) fn path_in(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.to_owned() } else { format!("{folder}/{name}") }
}

fn describe_other_files(listed: &BTreeSet<String>, selection: &Selection, wanted: Wanted<'_>) -> String {
    let is_single_file =
        |path: &&String| !path.contains('/') && (path.ends_with(".safetensors") || path.ends_with(".ckpt"));
    let single_files = Vec::from_iter(listed.iter().filter(is_single_file));
    if !single_files.is_empty() {
        let names = some_of(&single_files);
        return format!("only single files ({names}); download one and give its path");
    }
    if selection.configs.is_empty() {
        return "no files of a diffusers model".to_owned();
    }
    match wanted.variant {
        Some(variant) => format!("configs but no weights, plain or of the variant `{variant}`"),
        None => "configs but no weights".to_owned(),
    }
}
