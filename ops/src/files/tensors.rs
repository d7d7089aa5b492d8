//! Safetensors and PyTorch files as Burn's tensors, checked in full before anything is loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use burn::tensor::{Bytes, DType, Device, Shape, TensorData};
use gradzoo_common::files::{Element, StoredFile, StoredTensor};

use super::{FileError, Mismatch};
use crate::{AnyTensor, Precision};

/// An open file of named tensors. Tensors are read when asked for, and 8-bit floats are widened to f32.
#[derive(Clone)]
pub struct TensorFile {
    path: PathBuf,
    tensors: BTreeMap<String, Entry>,
    metadata: BTreeMap<String, String>,
    /// The type that floats are given, unless it is the device's.
    precision: Option<Precision>,
}

/// A stored tensor, or a stretch of one under another shape.
#[derive(Clone)]
struct Entry {
    stored: StoredTensor,
    dtype: DType,
    shape: Shape,
    /// The stored element at which it begins.
    start: usize,
}

impl TensorFile {
    /// Opens a safetensors file and checks that its header describes exactly its contents.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        Self::new(StoredFile::open_safetensors(path)?)
    }

    /// Opens a dictionary of tensors that `torch.save` wrote. Nothing in the file is executed.
    pub fn open_pytorch(path: &Path) -> Result<Self, FileError> {
        Self::new(StoredFile::open_pytorch(path)?)
    }

    /// Opens what the name's ending says: a PyTorch file, all the shards of a JSON index, or a safetensors file.
    pub fn open_any(path: &Path) -> Result<Self, FileError> {
        Self::new(StoredFile::open(path)?)
    }

    fn new(file: StoredFile) -> Result<Self, FileError> {
        let mut tensors = BTreeMap::new();
        for (name, stored) in file.tensors {
            let Some(dtype) = dtype_of(stored.element()) else {
                return Err(FileError::value(
                    &file.path,
                    &name,
                    "floats, integers or booleans",
                    stored.element(),
                ));
            };
            tensors.insert(name, Entry { dtype, shape: stored.shape().to_vec().into(), stored, start: 0 });
        }
        Ok(Self { path: file.path, tensors, metadata: file.metadata, precision: None })
    }

    /// An entry of the metadata in a safetensors header, or a text at the top of a PyTorch file.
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

    /// Has [`floats`](Self::floats) give tensors of this type, or with none those of the device's.
    pub fn read_as(self, precision: Option<Precision>) -> Self {
        Self { precision, ..self }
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

    /// Reads a tensor of floats as a constant, by default in the device's float type.
    pub fn floats(&self, name: &str, device: &Device) -> Result<AnyTensor, FileError> {
        let data = self.typed(name, "floats", |dtype| dtype.is_float())?;
        Ok(match self.precision {
            Some(precision) => AnyTensor::from_data_as_stored(precision.round(data), device),
            None => AnyTensor::from_data(data, device),
        })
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
        let Entry { stored, dtype, shape, start } = self.stored(name)?;
        let elements = *start..start + shape.num_elements();
        if stored.element().size() != dtype.size() {
            return Ok(TensorData::new(stored.floats(elements)?, shape.clone()));
        }
        TensorData::try_from_bytes(Bytes::from_bytes_vec(stored.bytes(elements)?), shape.clone(), *dtype)
            .map_err(|error| FileError::value(&self.path, name, "the bytes of its shape", error))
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
}

impl std::fmt::Debug for TensorFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TensorFile").field("path", &self.path).finish_non_exhaustive()
    }
}

/// The type that a tensor of this kind is read as.
fn dtype_of(element: Element) -> Option<DType> {
    Some(match element {
        Element::F64 => DType::F64,
        Element::F16 => DType::F16,
        Element::BF16 => DType::BF16,
        _ if element.is_float() => DType::F32,
        Element::I64 => DType::I64,
        Element::I32 => DType::I32,
        Element::I16 => DType::I16,
        Element::I8 => DType::I8,
        Element::U64 => DType::U64,
        Element::U32 => DType::U32,
        Element::U16 => DType::U16,
        Element::U8 | Element::Bool => DType::U8,
        _ => return None,
    })
}
