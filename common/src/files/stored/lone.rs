//! A file that holds one array and no more.

use std::ops::Range;
use std::path::Path;

use super::file::{StoredFile, is_pytorch};
use super::pytorch::{self, Lone};
use super::tensor::StoredTensor;
use crate::files::error::FileError;

/// The one tensor of a safetensors file, or the one tensor or NumPy array that `torch.save` has written.
#[derive(Clone, Debug)]
pub struct LoneArray(Place);

#[derive(Clone, Debug)]
enum Place {
    File(StoredTensor),
    Memory { shape: Vec<usize>, values: Vec<f32> },
}

impl LoneArray {
    /// Opens what the name's ending says. A PyTorch file that holds Python's `None` gives none.
    pub fn open(path: &Path) -> Result<Option<Self>, FileError> {
        let tensors = if is_pytorch(path) {
            match pytorch::open_lone(path)? {
                Lone::None => return Ok(None),
                Lone::Array { shape, values } => return Ok(Some(Self(Place::Memory { shape, values }))),
                Lone::Tensors(tensors) => tensors,
            }
        } else {
            StoredFile::open_safetensors(path)?.tensors.into_values().collect()
        };
        let found = match &tensors[..] {
            [tensor] if tensor.element().is_float() => return Ok(Some(Self(Place::File(tensor.clone())))),
            [tensor] => format!("one of {}", tensor.element()),
            [] => "none".to_owned(),
            several => format!("{} tensors", several.len()),
        };
        Err(FileError::malformed(path, "one tensor or NumPy array of floats", found))
    }

    /// Its shape.
    pub fn shape(&self) -> &[usize] {
        match &self.0 {
            Place::File(tensor) => tensor.shape(),
            Place::Memory { shape, .. } => shape,
        }
    }

    /// Reads some elements, counted in row-major order. They must lie within its [shape](Self::shape).
    pub fn floats(&self, elements: Range<usize>) -> Result<Vec<f32>, FileError> {
        match &self.0 {
            Place::File(tensor) => tensor.floats(elements),
            Place::Memory { values, .. } => Ok(values[elements].to_vec()),
        }
    }
}
