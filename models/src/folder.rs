//! Where the components of a model are.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gradzoo_ops::files::{FileError, JsonFile};

use crate::weights::CONFIG;

/// A diffusers folder, which has one subfolder for each component: `unet`, `text_encoder`, `scheduler`.
#[derive(Clone, Debug)]
pub struct ModelFolder {
    root: PathBuf,
    named: BTreeMap<String, PathBuf>,
}

impl ModelFolder {
    /// Opens a folder. A component that its `model_index.json` lists must be there once it is asked for.
    pub fn open(root: &Path) -> Result<Self, FileError> {
        if !std::fs::metadata(root).map_err(|source| FileError::read(root, source))?.is_dir() {
            return Err(FileError::malformed(root, "a model folder", "a file"));
        }
        let mut folder = Self { root: root.to_owned(), named: BTreeMap::new() };
        let index = root.join("model_index.json");
        if index.exists() {
            // A component is a library and a class. One that the pipeline lacks is two nulls.
            for (name, _) in JsonFile::open(&index)?.keys().iter().filter(|(_, entry)| entry[1].is_string()) {
                folder = folder.with_component(name, name);
            }
        }
        Ok(folder)
    }

    /// Takes the component `name` from another folder. A relative path starts at this one.
    pub fn with_component(mut self, name: &str, folder: impl AsRef<Path>) -> Self {
        self.named.insert(name.to_owned(), self.root.join(folder));
        self
    }

    /// The folder of a component, if the model has one of this name.
    pub fn component(&self, name: &str) -> Option<PathBuf> {
        self.named.get(name).cloned().or_else(|| Some(self.root.join(name)).filter(|folder| folder.exists()))
    }

    pub(crate) fn required(&self, name: &str) -> Result<PathBuf, FileError> {
        let expected = format!("a model folder with `{name}/{CONFIG}`");
        self.component(name)
            .ok_or_else(|| FileError::malformed(&self.root, expected, format!("no `{name}` in it")))
    }
}
