//! The tensors of a file, or of all weight files in a folder.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use gradzoo_common::files::{FileError, StoredFile};

use crate::settings::Settings;
use crate::trainer::Layout;
use crate::weight::Weight;
use crate::{folder, roles};

const SCALES: [&str; 3] = ["weight_scale", "scale_weight", "weight_scale_inv"];

pub(crate) struct Model {
    pub(crate) root: PathBuf,
    pub(crate) files: Vec<File>,
    /// The floats that an optimizer may have trained, by name.
    pub(crate) weights: BTreeMap<String, Weight>,
    /// The other floats, and every `alpha`.
    pub(crate) buffers: BTreeMap<String, Weight>,
    /// The files in a folder that should have weights, and have no tensors at all.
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
        let mut opened = Vec::new();
        for path in files {
            opened.extend(model.read(&path)?);
        }
        let repeats = model.repeat_names(&opened);
        for (file, repeats_names) in opened.into_iter().zip(repeats) {
            model.add(file, repeats_names)?;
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

    fn shown(&self, path: &Path) -> String {
        let within = path.strip_prefix(&self.root).unwrap_or(path);
        within.parent().unwrap_or(within).join(path.file_name().unwrap_or_default()).display().to_string()
    }

    fn subfolders(&self, path: &Path) -> String {
        let within = path.strip_prefix(&self.root).unwrap_or(path);
        within.parent().into_iter().flatten().map(|own| format!("{}.", own.display())).collect()
    }

    /// A file without the trainer's state in it. None if it is no file of weights.
    fn read(&mut self, path: &Path) -> Result<Option<StoredFile>, FileError> {
        let (mut file, unsupported) = if folder::is_pickle(path) {
            StoredFile::open_pytorch_in_part(path)?
        } else {
            (StoredFile::open(path)?, Vec::new())
        };
        let shown = self.shown(path);
        if file.tensors.is_empty() {
            if path != self.root && !folder::is_named_like_weights(path) {
                self.left_out.push(format!("`{shown}`: it holds no named weights"));
                return Ok(None);
            }
            // This refuses whatever it holds instead.
            let file = StoredFile::open(path)?;
            self.empty_files.push(shown);
            return Ok(Some(file));
        }
        let layout = Layout::of(&file);
        for name in unsupported.iter().filter(|name| !layout.is_state_by_name(name)) {
            if name.ends_with("weight") || name.ends_with("bias") {
                return Err(FileError::value(path, name, "a dense tensor of real numbers", "another kind"));
            }
            self.left_out.push(format!("`{name}` in `{shown}`: not a dense tensor of real numbers"));
        }
        let state = file.tensors.values().filter(|tensor| layout.is_state(tensor));
        let state: BTreeSet<_> = state.map(|tensor| tensor.name().to_owned()).collect();
        let keys: BTreeSet<_> = state.iter().filter_map(|name| name.split('.').next()).collect();
        self.left_out.extend(keys.iter().map(|key| format!("`{key}` in `{shown}`: a trainer's state")));
        file.tensors.retain(|name, _| !state.contains(name));
        Ok(Some(file))
    }

    /// For each file, whether another in its folder has a weight of the same name.
    fn repeat_names(&self, files: &[StoredFile]) -> Vec<bool> {
        let (mut repeats, mut owners) = (vec![false; files.len()], HashMap::new());
        for (index, file) in files.iter().enumerate() {
            let subfolders = self.subfolders(&file.path);
            for (name, stored) in &file.tensors {
                if stored.element().is_float()
                    && !is_buffer(name, file)
                    && let Some(other) = owners.insert(format!("{subfolders}{name}"), index)
                {
                    (repeats[index], repeats[other]) = (true, true);
                }
            }
        }
        repeats
    }

    fn add(&mut self, file: StoredFile, repeats_names: bool) -> Result<(), FileError> {
        let (shown, mut prefix) = (self.shown(&file.path), self.subfolders(&file.path));
        // Shards share their folder's names. Files that are other versions of each other cannot.
        if repeats_names {
            let stem = file.path.file_stem().unwrap_or_default().to_string_lossy().replace('.', "_");
            prefix += &format!("{stem}.{}.", file.path.extension().unwrap_or_default().display());
        }
        let mut quantised = 0;
        for (own, stored) in &file.tensors {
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
            let is_buffer = is_buffer(own, &file);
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
        if quantised > 0 {
            self.left_out.push(format!("{quantised} weights in `{shown}`: they are quantised to integers"));
        }
        let settings = Settings::of(&file)?;
        self.files.push(File { path: file.path, prefix, metadata: file.metadata, settings });
        Ok(())
    }
}

fn is_buffer(name: &str, file: &StoredFile) -> bool {
    roles::is_buffer(name)
        || SCALES.iter().any(|scale| name.ends_with(scale))
        || roles::is_of_spectral_norm(name, |other| file.tensors.contains_key(other))
}
