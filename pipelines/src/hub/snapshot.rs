//! Whether a snapshot in the cache has all that is wanted. Either tool may have left it half done.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::cache::Cache;
use super::files::{MODEL_INDEX, NETWORKS, SCHEDULER, Selection, TOKENIZERS, Wanted, path_in};
use super::names::some_of;

/// A snapshot that has every wanted file.
pub(super) struct Snapshot {
    #[cfg_attr(not(feature = "hub"), allow(dead_code, reason = "only a download uses all of it"))]
    pub(super) commit: String,
    pub(super) folder: PathBuf,
    pub(super) selection: Selection,
}

impl Snapshot {
    /// The error says what the snapshot has instead, such as "no `unet/config.json`".
    pub(super) fn open(cache: &Cache, commit: &str, wanted: Wanted<'_>) -> Result<Self, String> {
        let folder = cache.snapshot(commit);
        let mut missing = Vec::new();
        let selection = match cache.listing(commit) {
            Some(listed) => Selection::new(&listed, wanted)?,
            None => {
                let present = cache.files_in(commit);
                let selection = Selection::new(&present, wanted)?;
                missing = missing_parts(&folder, &present, &selection, wanted);
                selection
            }
        };
        let mut paths = Vec::from_iter(selection.paths().cloned());
        for weights in &selection.weights {
            if folder.join(&weights.path).is_file() {
                paths.extend(weights.shards(&folder)?);
            }
        }
        missing.extend(paths.into_iter().filter(|path| !folder.join(path).is_file()));
        if !missing.is_empty() {
            return Err(format!("no {}", some_of(&missing)));
        }
        Ok(Self { commit: commit.to_owned(), folder, selection })
    }
}

/// What the components lack, for a snapshot of which nobody noted what the Hub has.
fn missing_parts(
    snapshot: &Path,
    present: &BTreeSet<String>,
    selection: &Selection,
    wanted: Wanted<'_>,
) -> Vec<String> {
    let named = named_components(snapshot);
    let has = |folder: &str, name: &str| present.contains(&path_in(folder, name));
    let is_expected = |folder: &&str| named.contains(*folder) || snapshot.join(folder).is_dir();

    let mut missing = Vec::new();
    for folder in NETWORKS.into_iter().filter(is_expected) {
        let has_weights = selection.weights.iter().any(|weights| weights.folder == folder);
        if !has(folder, "config.json") {
            missing.push(path_in(folder, "config.json"));
        } else if wanted.with_weights && !has_weights {
            missing.push(path_in(folder, "*.safetensors"));
        }
    }
    let mut tokenizers = Vec::from_iter(TOKENIZERS.into_iter().filter(is_expected));
    if !wanted.with_weights && (has("", "vocab.json") || has("", "merges.txt")) {
        tokenizers.push("");
    }
    for folder in tokenizers {
        for name in ["vocab.json", "merges.txt"] {
            if !has(folder, name) && !has(folder, "tokenizer.json") {
                missing.push(path_in(folder, name));
            }
        }
    }
    if is_expected(&SCHEDULER) && !has(SCHEDULER, "scheduler_config.json") {
        missing.push(path_in(SCHEDULER, "scheduler_config.json"));
    }
    missing
}

/// The components that `model_index.json` names. If it is malformed, the loader will say so.
fn named_components(snapshot: &Path) -> BTreeSet<String> {
    let bytes = std::fs::read(snapshot.join(MODEL_INDEX)).unwrap_or_default();
    let index: BTreeMap<String, Value> = serde_json::from_slice(&bytes).unwrap_or_default();
    // A component is a library and a class. One that the pipeline lacks is two nulls.
    index.into_iter().filter(|(_, entry)| entry[1].is_string()).map(|(name, _)| name).collect()
}
