//! Writing safetensors files, atomically.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::Path;

use burn::tensor::{DType, TensorData};
use gradzoo_common::files::replace;
use serde_json::json;

use super::FileError;

/// Writes a safetensors file of floats and 64-bit integers, atomically.
pub fn write_tensors(path: &Path, tensors: &[(String, TensorData)]) -> Result<(), FileError> {
    let mut writer = TensorWriter::default();
    for (name, data) in tensors {
        writer.add(name, data.dtype(), data.shape().as_slice(), || data.clone());
    }
    writer.write(path)
}

/// A safetensors file whose tensors are fetched one at a time, as they are written.
///
/// The same contents give the same bytes, which the `safetensors` crate does not promise for metadata.
#[derive(Default)]
pub struct TensorWriter<'a> {
    tensors: Vec<Pending<'a>>,
    metadata: BTreeMap<String, String>,
}

struct Pending<'a> {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    fetch: Box<dyn FnOnce() -> TensorData + 'a>,
}

impl<'a> TensorWriter<'a> {
    /// Adds a tensor of floats, 64-bit integers or bytes. `fetch` must return as many elements as `shape` has.
    pub fn add(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        fetch: impl FnOnce() -> TensorData + 'a,
    ) {
        self.tensors.push(Pending {
            name: name.to_owned(),
            dtype,
            shape: shape.to_vec(),
            fetch: Box::new(fetch),
        });
    }

    /// Adds an entry to the header's metadata.
    pub fn note(&mut self, key: &str, value: impl ToString) {
        self.metadata.insert(key.to_owned(), value.to_string());
    }

    /// Writes the file, atomically.
    pub fn write(mut self, path: &Path) -> Result<(), FileError> {
        // The widest first, so that every tensor is aligned.
        self.tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype.size()));
        let size = |tensor: &Pending| tensor.shape.iter().product::<usize>() * tensor.dtype.size();
        let (mut entries, mut names, mut end) = (Vec::new(), HashSet::new(), 0);
        if !self.metadata.is_empty() {
            entries.push(format!(r#""__metadata__":{}"#, json!(self.metadata)));
        }
        for tensor in &self.tensors {
            let dtype = format!("{:?}", tensor.dtype);
            if !["F64", "F32", "F16", "BF16", "I64", "U64", "U8"].contains(&dtype.as_str()) {
                return Err(FileError::value(path, &tensor.name, "floats, 64-bit integers or bytes", dtype));
            }
            let [name, shape, offsets] =
                [json!(tensor.name), json!(tensor.shape), json!([end, end + size(tensor)])];
            entries.push(format!(r#"{name}:{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}"#));
            if tensor.name == "__metadata__" {
                return Err(FileError::value(
                    path,
                    &tensor.name,
                    "a tensor's name",
                    "the one that the format reserves",
                ));
            }
            if !names.insert(&tensor.name) {
                return Err(FileError::value(path, &tensor.name, "one tensor of this name", "two"));
            }
            end += size(tensor);
        }
        let mut header = format!("{{{}}}", entries.join(",")).into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        replace(path, |file| {
            file.write_all(&(header.len() as u64).to_le_bytes())?;
            file.write_all(&header)?;
            for tensor in self.tensors {
                let (expected, data) = (size(&tensor), (tensor.fetch)());
                if (data.dtype(), data.as_bytes().len()) != (tensor.dtype, expected) {
                    return Err(io::Error::other(format!("`{}` is not what was announced", tensor.name)));
                }
                file.write_all(data.as_bytes())?;
            }
            Ok(())
        })
    }
}

impl std::fmt::Debug for TensorWriter<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TensorWriter").field("metadata", &self.metadata).finish_non_exhaustive()
    }
}
