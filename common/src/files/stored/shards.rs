//! The index of weights that are spread over several files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::files::error::FileError;
use crate::files::json::JsonFile;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// One of the files, and the tensors that the index lists for it.
pub(super) struct Shard {
    pub(super) path: PathBuf,
    listed: BTreeSet<String>,
}

pub(super) fn listed_in(index: &Path) -> Result<Vec<Shard>, FileError> {
    let Index { weight_map } = JsonFile::open(index)?.parse()?;
    let mut by_file: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for (tensor, file) in weight_map {
        // Links are followed, since a Hugging Face cache consists of them.
        let parts = Vec::from_iter(Path::new(&file).components());
        let is_index = file.to_lowercase().ends_with(".json");
        if !matches!(parts[..], [Component::Normal(_)]) || file.contains('\\') || is_index {
            let expected = "a weights file in the index's own folder";
            return Err(FileError::value(index, &tensor, expected, format!("`{file}`")));
        }
        by_file.entry(file).or_default().insert(tensor);
    }
    Ok(by_file.into_iter().map(|(file, listed)| Shard { path: index.with_file_name(file), listed }).collect())
}

impl Shard {
    /// Refuses a file whose tensors are not exactly the listed ones.
    pub(super) fn check(&self, found: &BTreeSet<String>) -> Result<(), FileError> {
        let refuse = |name, expected, found| Err(FileError::value(&self.path, name, expected, found));
        if let Some(name) = self.listed.difference(found).next() {
            return refuse(name, "this tensor, as the index says", "none");
        }
        if let Some(name) = found.difference(&self.listed).next() {
            return refuse(name, "only what the index lists for this file", "this tensor too");
        }
        Ok(())
    }
}
