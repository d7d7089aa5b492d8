//! The tensors of a file, or of all weight files in a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use gradzoo_common::files::{FileError, StoredFile};

use crate::settings::Settings;
use crate::weight::Weight;
use crate::{folder, roles};

/// The keys beside the weights in a trainer's checkpoint.
const STATE_KEYS: [&str; 13] = [
    "optimizer",
    "optimizers",
    "optimizer_states",
    "optimizer_state_dict",
    "optim",
    "opt",
    "lr_scheduler",
    "lr_schedulers",
    "scheduler_state_dict",
    "callbacks",
    "loops",
    "scaler",
    "hyper_parameters",
];
const SCALES: [&str; 3] = ["weight_scale", "scale_weight", "weight_scale_inv"];

pub(crate) struct Model {
    pub(crate) root: PathBuf,
    pub(crate) files: Vec<File>,
    /// The floats that an optimizer may have trained, by name.
    pub(crate) weights: BTreeMap<String, Weight>,
    /// The other floats, and every `alpha`.
    pub(crate) buffers: BTreeMap<String, Weight>,
    /// The files in a folder that have no tensors at all.
    pub(crate) empty_files: Vec<String>,
    pub(crate) left_out: Vec<String>,
}

pub(crate) struct File {
    pub(crate) path: PathBuf,
    /// What the names of its tensors begin with.
    pub(crate) prefix: String,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) settings: Settings,
}

impl Model {
    /// In a folder, a name begins with the subfolders that its file is in, such as `unet.`.
    pub(crate) fn open(root: &Path) -> Result<Self, FileError> {
        let folder::Listing { files, left_out } = if root.is_dir() {
            folder::list(root)?
        } else {
            folder::Listing { files: vec![root.to_owned()], left_out: Vec::new() }
        };
        let (weights, buffers) = (BTreeMap::new(), BTreeMap::new());
        let mut model = Self {
            root: root.to_owned(),
            files: Vec::new(),
            weights,
            buffers,
            empty_files: Vec::new(),
            left_out,
        };
        for path in files {
            model.add(StoredFile::open(&path)?)?;
        }
        if model.weights.is_empty() {
            return Err(FileError::malformed(
                root,
                "weights in safetensors or PyTorch files",
                "no tensor of floats",
            ));
        }
        Ok(model)
    }

    fn add(&mut self, file: StoredFile) -> Result<(), FileError> {
        let within = file.path.strip_prefix(&self.root).unwrap_or(&file.path);
        let file_name = file.path.file_name().unwrap_or_default().to_string_lossy();
        let shown = within.parent().unwrap_or(within).join(&*file_name).display().to_string();
        let mut prefix: String =
            within.parent().into_iter().flatten().map(|own| format!("{}.", own.display())).collect();
        // Shards share their folder's names. Files that are other versions of each other cannot.
        if file.tensors.keys().any(|name| self.weights.contains_key(&format!("{prefix}{name}"))) {
            prefix = format!("{prefix}{file_name}.");
        }
        if file.tensors.is_empty() {
            self.empty_files.push(shown.clone());
        }
        let (is_pytorch, mut state, mut quantised) = (folder::is_pytorch(&file.path), BTreeSet::new(), 0);
        for (own, stored) in &file.tensors {
            if let Some((key, _)) =
                own.split_once('.').filter(|(key, _)| is_pytorch && STATE_KEYS.contains(key))
            {
                state.insert(key);
                continue;
            }
            if !stored.element().is_float() && !own.ends_with(".alpha") {
                quantised += usize::from(own.ends_with("weight"));
                continue;
            }
            let name = format!("{prefix}{own}");
            let mut weight = Weight::new(name.clone(), stored.clone(), self.files.len());
            if let Some(layer) = own.strip_suffix("weight").filter(|_| stored.element().size() == 1) {
                weight.is_scaled =
                    SCALES.iter().any(|scale| file.tensors.contains_key(&format!("{layer}{scale}")));
            }
            let is_buffer = roles::is_buffer(own) || SCALES.iter().any(|scale| own.ends_with(scale));
            let list = if is_buffer { &mut self.buffers } else { &mut self.weights };
            if list.insert(name.clone(), weight).is_some() && !is_buffer {
                return Err(FileError::value(
                    &file.path,
                    &name,
                    "one tensor of this name in the folder",
                    "two",
                ));
            }
        }
        self.left_out.extend(state.iter().map(|key| format!("`{key}` in `{shown}`: a trainer's state")));
        if quantised > 0 {
            self.left_out.push(format!("{quantised} weights in `{shown}`: they are quantised to integers"));
        }
        let settings = Settings::of(&file)?;
        self.files.push(File { path: file.path, prefix, metadata: file.metadata, settings });
        Ok(())
    }
}
