//! A folder with a `case.json`: a model, its inputs, and what PyTorch computed for them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gradzoo_lora::Lora;
use gradzoo_models::ModelFolder;
use gradzoo_ops::files::{FileError, JsonFile};
use serde::Deserialize;

use crate::ZooError;

pub(crate) const CASE_FILE: &str = "case.json";

pub(crate) struct Case {
    pub(crate) root: PathBuf,
    pub(crate) json: JsonFile,
    pub(crate) folder: ModelFolder,
}

#[derive(Deserialize)]
struct AdapterFiles {
    peft: BTreeMap<String, PathBuf>,
}

impl Case {
    pub(crate) fn open(root: &Path) -> Result<Self, FileError> {
        let mut folder = ModelFolder::open(root)?;
        let json = JsonFile::open(&root.join(CASE_FILE))?;
        for (name, path) in
            json.require::<BTreeMap<String, PathBuf>>("components", "a folder for each component")?
        {
            folder = folder.with_component(&name, path);
        }
        Ok(Self { root: root.to_owned(), json, folder })
    }

    /// The case's own adapters, by component.
    pub(crate) fn adapters(&self) -> Result<BTreeMap<String, Lora>, ZooError> {
        let files = self.json.get::<AdapterFiles>("adapters", "`peft`, with a folder for each component")?;
        let open = |(component, path): (String, PathBuf)| {
            Ok((component.clone(), Lora::from_peft(&self.root.join(path))?.within(component)))
        };
        files.into_iter().flat_map(|files| files.peft).map(open).collect()
    }
}
