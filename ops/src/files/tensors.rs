//! Safetensors and PyTorch files, read through burn-store and checked in full before anything is loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn::store::burn_pack::Tensor as Stored;
use burn::store::{ModuleStore, PytorchStore, SafetensorsStore};
use burn::tensor::{Bytes, DType, Device, Shape, TensorData};

use super::raw::{Contents, diagnose, placeholder};
use super::{FileError, Mismatch, shards, size_of_file};
use crate::AnyTensor;

/// An open file of named tensors. Tensors are read when asked for.
#[derive(Clone)]
pub struct TensorFile {
    path: PathBuf,
    tensors: BTreeMap<String, Entry>,
    metadata: BTreeMap<String, String>,
}

/// A stored tensor, or a stretch of one under another shape.
#[derive(Clone)]
struct Entry {
    stored: Stored,
    /// A PyTorch file has none: its tensors read themselves.
    contents: Option<Arc<Contents>>,
    dtype: DType,
    shape: Shape,
    /// The stored element at which it begins.
    start: usize,
}

impl TensorFile {
    /// Opens a safetensors file and checks that its header describes exactly its contents.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        let (size, unreadable) = (size_of_file(path)?, |source| FileError::read(path, source));
        match SafetensorsStore::from_file(path).get_all_tensors() {
            Ok(tensors) => Ok(Self::new(path, tensors, Some(Contents::open(path).map_err(unreadable)?))),
            Err(error) => Err(broken(
                path,
                "a whole safetensors file",
                diagnose(path, size).map_err(unreadable)?,
                error,
            )),
        }
    }

    /// Opens a dictionary of tensors that `torch.save` wrote. Nothing in the file is executed.
    pub fn open_pytorch(path: &Path) -> Result<Self, FileError> {
        size_of_file(path)?;
        // By default the store closes gaps in indices, and would turn `net.2` into `net.1`.
        match PytorchStore::from_file(path).map_indices_contiguous(false).get_all_tensors() {
            Ok(tensors) => Ok(Self::new(path, tensors, None)),
            Err(error) => {
                let found = placeholder(path).map_err(|source| FileError::read(path, source))?;
                Err(broken(path, "a whole file from `torch.save`", found, error))
            }
        }
    }

    /// Opens what the name's ending says: a PyTorch file, all the shards of a JSON index, or a safetensors file.
    pub fn open_any(path: &Path) -> Result<Self, FileError> {
        match path.extension().and_then(|ending| ending.to_str()).map(str::to_lowercase).as_deref() {
            Some("bin" | "pt" | "pth" | "ckpt") => Self::open_pytorch(path),
            Some("json") => Self::open_shards(path),
            _ => Self::open(path),
        }
    }

    fn open_shards(index: &Path) -> Result<Self, FileError> {
        let mut tensors = BTreeMap::new();
        for shard in shards::listed_in(index)? {
            let file = Self::open_any(&shard.path)?;
            shard.check(&file.tensors.keys().cloned().collect())?;
            tensors.extend(file.tensors);
        }
        Ok(Self { path: index.to_owned(), tensors, metadata: BTreeMap::new() })
    }

    fn new(path: &Path, tensors: &BTreeMap<String, Stored>, contents: Option<Contents>) -> Self {
        let metadata = contents.as_ref().map(|contents| contents.metadata.clone()).unwrap_or_default();
        let contents = contents.map(Arc::new);
        let entry = |(name, stored): (&String, &Stored)| {
            let (contents, dtype, shape) = (contents.clone(), stored.dtype, stored.shape.clone());
            (name.clone(), Entry { stored: stored.clone(), contents, dtype, shape, start: 0 })
        };
        Self { path: path.to_owned(), tensors: tensors.iter().map(entry).collect(), metadata }
    }

    /// An entry of the metadata in a safetensors header.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// Replaces the tensor `name` by `parts`, which share its first dimension out evenly and keep only `rank`
    /// dimensions. Nothing happens unless it has such a tensor, and those that are dropped are of size 1.
    pub fn split(&mut self, name: &str, parts: &[String], rank: usize) {
        let fits = |entry: &&Entry| {
            let shape = entry.shape.as_slice();
            shape.first().is_some_and(|rows| rows.is_multiple_of(parts.len()))
                && shape.iter().skip(rank).all(|&size| size == 1)
        };
        let Some(whole) = self.tensors.get(name).filter(fits).cloned() else {
            return;
        };
        self.tensors.remove(name);
        for (index, part) in parts.iter().enumerate() {
            let mut shape = Vec::from_iter(whole.shape.iter().copied().take(rank.max(1)));
            shape[0] /= parts.len();
            let start = whole.start + index * shape.iter().product::<usize>();
            self.tensors.insert(part.clone(), Entry { shape: shape.into(), start, ..whole.clone() });
        }
    }

    /// Gives the tensor `name` another shape, if that has as many elements.
    pub fn reshape(&mut self, name: &str, shape: &[usize]) {
        if let Some(entry) = self
            .tensors
            .get_mut(name)
            .filter(|entry| entry.shape.num_elements() == shape.iter().product::<usize>())
        {
            entry.shape = shape.to_vec().into();
        }
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The shape of a tensor, if the file has it.
    pub fn shape(&self, name: &str) -> Option<Vec<usize>> {
        self.tensors.get(name).map(|tensor| tensor.shape.as_slice().to_vec())
    }

    /// The element type of a tensor, if the file has it.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        self.tensors.get(name).map(|tensor| tensor.dtype)
    }

    /// Gives each tensor the name that `rename` returns, and leaves out those for which it returns none.
    pub fn renamed(mut self, rename: impl Fn(&str) -> Option<String>) -> Result<Self, FileError> {
        for (old, tensor) in std::mem::take(&mut self.tensors) {
            if let Some(new) = rename(&old)
                && self.tensors.insert(new.clone(), tensor).is_some()
            {
                return Err(FileError::value(
                    &self.path,
                    &new,
                    "one tensor",
                    "two, under different spellings",
                ));
            }
        }
        Ok(self)
    }

    /// Checks that the file holds exactly the `expected` names and shapes, as floats, and lists every departure.
    pub fn check<'a>(
        &self,
        expected: impl IntoIterator<Item = (&'a str, &'a [usize])>,
    ) -> Result<(), FileError> {
        let mut unused: BTreeSet<&str> = self.names().collect();
        let mut mismatches = Vec::new();
        for (name, shape) in expected {
            unused.remove(name);
            let name = name.to_owned();
            mismatches.push(match self.tensors.get(&name) {
                None => Mismatch::Missing(name),
                Some(found) if found.shape.as_slice() != shape => {
                    Mismatch::Shape { name, expected: shape.to_vec(), found: found.shape.as_slice().to_vec() }
                }
                Some(found) if !found.dtype.is_float() => {
                    Mismatch::Type { name, found: format!("{:?}", found.dtype) }
                }
                Some(_) => continue,
            });
        }
        mismatches.extend(unused.into_iter().map(|name| Mismatch::Unused(name.to_owned())));
        if mismatches.is_empty() {
            Ok(())
        } else {
            Err(FileError::Tensors { path: self.path.clone(), mismatches })
        }
    }

    /// Reads a tensor of floats as a constant in the device's float type.
    pub fn floats(&self, name: &str, device: &Device) -> Result<AnyTensor, FileError> {
        Ok(AnyTensor::from_data(self.typed(name, "floats", |dtype| dtype.is_float())?, device))
    }

    /// Reads a tensor of indices, such as token ids or timesteps, in row-major order.
    pub fn indices(&self, name: &str) -> Result<Vec<usize>, FileError> {
        let data = self.typed(name, "integers", |dtype| dtype.is_int())?;
        let index = |value: i64| {
            usize::try_from(value).map_err(|_| FileError::value(&self.path, name, "no negative value", value))
        };
        data.iter::<i64>().map(index).collect()
    }

    /// Reads a tensor as it is stored.
    pub fn data(&self, name: &str) -> Result<TensorData, FileError> {
        let tensor = self.stored(name)?;
        self.decode(tensor, self.bytes(tensor, 0..tensor.shape.num_elements())?, tensor.shape.clone())
    }

    /// Reads a tensor flat, in pieces of at most `length` elements.
    ///
    /// Of a safetensors file only one piece is in memory at a time, and of a PyTorch file one tensor.
    pub fn pieces(
        &self,
        name: &str,
        length: usize,
    ) -> Result<impl Iterator<Item = Result<TensorData, FileError>> + use<'_>, FileError> {
        let (tensor, length) = (self.stored(name)?, length.max(1));
        let (count, size) = (tensor.shape.num_elements(), tensor.dtype.size());
        let whole = tensor.contents.is_none().then(|| self.bytes(tensor, 0..count)).transpose()?;
        Ok((0..count).step_by(length).map(move |start| {
            let end = count.min(start.saturating_add(length));
            let bytes = match &whole {
                Some(whole) => Bytes::from_bytes_vec(whole[start * size..end * size].to_vec()),
                None => self.bytes(tensor, start..end)?,
            };
            self.decode(tensor, bytes, [end - start].into())
        }))
    }

    fn typed(&self, name: &str, kind: &str, accepts: fn(DType) -> bool) -> Result<TensorData, FileError> {
        let refuse = |found: String| FileError::value(&self.path, name, format!("a tensor of {kind}"), found);
        match self.tensors.get(name) {
            None => Err(refuse("no such tensor".to_owned())),
            Some(tensor) if !accepts(tensor.dtype) => Err(refuse(format!("{:?}", tensor.dtype))),
            Some(tensor) if tensor.shape.is_empty() || tensor.shape.num_elements() == 0 => {
                Err(refuse(format!("the shape {:?}", tensor.shape.as_slice())))
            }
            Some(_) => self.data(name),
        }
    }

    fn stored(&self, name: &str) -> Result<&Entry, FileError> {
        self.tensors.get(name).ok_or_else(|| FileError::value(&self.path, name, "a tensor", "no such tensor"))
    }

    /// The bytes of some `elements`.
    fn bytes(&self, tensor: &Entry, elements: Range<usize>) -> Result<Bytes, FileError> {
        let place = |element: usize| (tensor.start + element) * tensor.dtype.size();
        let range = place(elements.start)..place(elements.end);
        let bytes = match &tensor.contents {
            Some(contents) => contents.read(&tensor.stored.name, range).map(Bytes::from_bytes_vec),
            None => match tensor.stored.to_bytes() {
                Ok(whole) if whole.len() > range.len() => {
                    Ok(Bytes::from_bytes_vec(whole.get(range).unwrap_or_default().to_vec()))
                }
                other => other.map_err(|error| std::io::Error::other(error.to_string())),
            },
        };
        bytes.map_err(|source| FileError::read(&self.path, source))
    }

    fn decode(&self, tensor: &Entry, bytes: Bytes, shape: Shape) -> Result<TensorData, FileError> {
        TensorData::try_from_bytes(bytes, shape, tensor.dtype).map_err(|error| {
            FileError::value(&self.path, &tensor.stored.name, "the bytes of its shape", error)
        })
    }
}

impl std::fmt::Debug for TensorFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TensorFile").field("path", &self.path).finish_non_exhaustive()
    }
}

fn broken(path: &Path, expected: &str, found: Option<String>, error: impl std::fmt::Display) -> FileError {
    FileError::malformed(
        path,
        expected,
        found.unwrap_or_else(|| format!("one that cannot be read ({error})")),
    )
}
