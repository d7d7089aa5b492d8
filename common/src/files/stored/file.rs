//! A file's tensors and metadata, whatever its format.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::tensor::StoredTensor;
use super::{pytorch, safetensors, shards};
use crate::files::ends_in;
use crate::files::error::FileError;

/// The table of contents of a file of tensors. It has been checked against the size of the file.
#[derive(Clone, Debug)]
pub struct StoredFile {
    /// Where the file is, or the index of its shards.
    pub path: PathBuf,
    /// The tensors by name. In a PyTorch file a name is the keys that lead to the tensor, joined by dots.
    pub tensors: BTreeMap<String, StoredTensor>,
    /// The metadata of a safetensors header, or the strings at the top level of a PyTorch file.
    pub metadata: BTreeMap<String, String>,
}

impl StoredFile {
    /// Opens a safetensors file and checks that its header describes exactly its contents.
    pub fn open_safetensors(path: &Path) -> Result<Self, FileError> {
        let (tensors, metadata) = safetensors::open(path)?;
        Ok(Self::new(path, tensors, metadata))
    }

    /// Opens a dictionary of tensors that `torch.save` wrote. Nothing in the file is executed.
    pub fn open_pytorch(path: &Path) -> Result<Self, FileError> {
        let contents = pytorch::open_whole(path)?;
        Ok(Self::new(path, contents.tensors, contents.metadata))
    }

    /// Like [`open_pytorch`](Self::open_pytorch), but returns the names of sparse, complex and quantised tensors
    /// instead of refusing them. If the file holds no dictionary, the one name is empty.
    pub fn open_pytorch_in_part(path: &Path) -> Result<(Self, Vec<String>), FileError> {
        let contents = pytorch::open(path)?;
        Ok((Self::new(path, contents.tensors, contents.metadata), contents.unsupported))
    }

    /// Opens what the name's ending says: a PyTorch file, all the shards of a JSON index, or a safetensors file.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        if is_pytorch(path) {
            Self::open_pytorch(path)
        } else if ends_in(path, &["json"]) {
            Self::open_shards(path)
        } else {
            Self::open_safetensors(path)
        }
    }

    fn open_shards(index: &Path) -> Result<Self, FileError> {
        let mut tensors = BTreeMap::new();
        for shard in shards::listed_in(index)? {
            let file = Self::open(&shard.path)?;
            shard.check(&file.tensors.keys().cloned().collect())?;
            tensors.extend(file.tensors);
        }
        Ok(Self { path: index.to_owned(), tensors, metadata: BTreeMap::new() })
    }

    fn new(path: &Path, tensors: Vec<StoredTensor>, metadata: BTreeMap<String, String>) -> Self {
        let tensors = tensors.into_iter().map(|tensor| (tensor.name().to_owned(), tensor)).collect();
        Self { path: path.to_owned(), tensors, metadata }
    }
}

pub(super) fn is_pytorch(path: &Path) -> bool {
    ends_in(path, &["bin", "pt", "pth", "ckpt"])
}
