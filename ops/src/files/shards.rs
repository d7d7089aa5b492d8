//! Weights that are spread over several files, with an index.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use super::{FileError, JsonFile, TensorFile};

pub(super) fn open(index: &Path) -> Result<Vec<TensorFile>, FileError> {
    let map: BTreeMap<String, String> =
        JsonFile::open(index)?.require("weight_map", "a file name for each tensor")?;
    let mut listed: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for (tensor, file) in &map {
        // Links are followed, since a Hugging Face cache consists of them.
        let parts = Vec::from_iter(Path::new(file).components());
        if !matches!(parts[..], [Component::Normal(_)]) || file.contains('\\') || file.ends_with(".json") {
            return Err(FileError::value(
                index,
                tensor,
                "a weights file in the index's own folder",
                format!("`{file}`"),
            ));
        }
        listed.entry(file).or_default().insert(tensor);
    }
    let open = |(file, listed): (&str, BTreeSet<&str>)| {
        let shard = TensorFile::open_any(&index.with_file_name(file))?;
        let found = BTreeSet::from_iter(shard.names());
        let refuse = |name, expected, found| Err(FileError::value(shard.path(), name, expected, found));
        if let Some(name) = listed.difference(&found).next() {
            return refuse(name, "this tensor, as the index says", "none");
        }
        if let Some(name) = found.difference(&listed).next() {
            return refuse(name, "only what the index lists for this file", "this tensor too");
        }
        Ok(shard)
    };
    listed.into_iter().map(open).collect()
}
