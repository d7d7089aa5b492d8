//! The tensors of a file, or of all weight files in a folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::tensor::DType;
use gradzoo_ops::files::{FileError, TensorFile};
use walkdir::WalkDir;

/// The elements of a piece. Two pieces as f64 are 16 MB.
const PIECE: usize = 1 << 20;
const PYTORCH: [&str; 4] = ["bin", "pt", "pth", "ckpt"];
/// What trainers save beside the weights.
const STATE_FILES: [&str; 7] =
    ["optimizer", "scheduler", "scaler", "rng_state", "random_states", "training_args", "sampler"];
/// Float tensors that no optimizer trains.
const BUFFERS: [&str; 5] = [".alpha", ".running_mean", ".running_var", ".pos_encoder.pe", ".inv_freq"];

pub(super) struct Weights {
    files: Vec<TensorFile>,
    /// For each parameter, its file and its name there.
    tensors: BTreeMap<String, (usize, String)>,
    /// The same for the buffers.
    buffers: BTreeMap<String, (usize, String)>,
}

impl Weights {
    /// In a folder, a name begins with the subfolders that its file is in, such as `unet.`.
    pub(super) fn open(root: &Path) -> Result<Self, FileError> {
        let paths = if root.is_dir() { files_in(root)? } else { vec![root.to_owned()] };
        let mut weights = Self { files: Vec::new(), tensors: BTreeMap::new(), buffers: BTreeMap::new() };
        for (index, path) in paths.iter().enumerate() {
            let file =
                if is_pytorch(path) { TensorFile::open_pytorch(path) } else { TensorFile::open(path) }?;
            let folders = path.strip_prefix(root).ok().and_then(Path::parent).into_iter().flatten();
            let mut prefix: String = folders.map(|folder| format!("{}.", folder.display())).collect();
            let names: Vec<_> =
                file.names().filter(|name| file.dtype(name).is_some_and(|dtype| dtype.is_float())).collect();
            // Shards share their folder's names. Files that are other versions of each other cannot.
            if names.iter().any(|name| weights.tensors.contains_key(&format!("{prefix}{name}"))) {
                prefix = format!("{prefix}{}.", path.file_name().unwrap_or_default().display());
            }
            for name in names {
                let is_buffer = BUFFERS.iter().any(|ending| name.ends_with(ending));
                let list = if is_buffer { &mut weights.buffers } else { &mut weights.tensors };
                list.insert(format!("{prefix}{name}"), (index, name.to_owned()));
            }
            weights.files.push(file);
        }
        if weights.tensors.is_empty() {
            return Err(FileError::malformed(
                root,
                "weights in safetensors or PyTorch files",
                "no tensor of floats",
            ));
        }
        Ok(weights)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub(super) fn buffers(&self) -> impl Iterator<Item = &str> {
        self.buffers.keys().map(String::as_str)
    }

    pub(super) fn shape(&self, name: &str) -> Option<Vec<usize>> {
        self.place(name).and_then(|(file, name)| file.shape(name))
    }

    pub(super) fn dtype(&self, name: &str) -> Option<DType> {
        self.place(name).and_then(|(file, name)| file.dtype(name))
    }

    /// The values of a tensor, piece by piece. One that is not there has none.
    pub(super) fn pieces(
        &self,
        name: &str,
    ) -> Result<impl Iterator<Item = Result<Vec<f64>, FileError>>, FileError> {
        let pieces = self.place(name).map(|(file, name)| file.pieces(name, PIECE)).transpose()?;
        Ok(pieces.into_iter().flatten().map(|piece| piece.map(|piece| gradzoo_ops::stats::widen(&piece))))
    }

    fn place(&self, name: &str) -> Option<(&TensorFile, &str)> {
        let (index, name) = self.tensors.get(name).or_else(|| self.buffers.get(name))?;
        Some((&self.files[*index], name))
    }
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

fn is_pytorch(path: &Path) -> bool {
    PYTORCH.iter().any(|extension| has_extension(path, extension))
}

/// Each folder's safetensors files, or if it has none its PyTorch files. A `.fp16` copy of another is left out.
fn files_in(root: &Path) -> Result<Vec<PathBuf>, FileError> {
    let is_visible = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let mut paths = Vec::new();
    for entry in
        WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_visible)
    {
        let entry = entry.map_err(|error| {
            let path = error.path().unwrap_or(root).to_owned();
            FileError::read(&path, error.into())
        })?;
        let is_state = STATE_FILES.iter().any(|start| entry.file_name().to_string_lossy().starts_with(start));
        let is_weights = has_extension(entry.path(), "safetensors") || is_pytorch(entry.path());
        if entry.file_type().is_file() && is_weights && !is_state {
            paths.push(entry.into_path());
        }
    }
    let is_copy = |path: &PathBuf| {
        let plain =
            path.with_file_name(path.file_name().unwrap_or_default().to_string_lossy().replace(".fp16", ""));
        let has_safetensors = paths.iter().any(|other| other.parent() == path.parent() && !is_pytorch(other));
        (plain != *path && paths.contains(&plain)) || (is_pytorch(path) && has_safetensors)
    };
    Ok(paths.iter().filter(|path| !is_copy(path)).cloned().collect())
}
