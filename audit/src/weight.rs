//! A tensor under the name that the audit shows.

use std::ops::Range;

use gradzoo_common::files::{FileError, StoredTensor};

/// A stored tensor, some rows of a fused one, or the transpose of one.
#[derive(Clone)]
pub(crate) struct Weight {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) stored: StoredTensor,
    /// Its file's place in the model's list.
    pub(crate) file: usize,
    /// Whether its values mean nothing without a scale that is stored beside it.
    pub(crate) is_scaled: bool,
    /// The stored element at which it begins.
    start: usize,
    is_transposed: bool,
}

impl Weight {
    pub(crate) fn new(name: String, stored: StoredTensor, file: usize) -> Self {
        Self {
            name,
            shape: stored.shape().to_vec(),
            stored,
            file,
            is_scaled: false,
            start: 0,
            is_transposed: false,
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The shape without its sizes of 1, since a 1×1 convolution is a linear layer.
    pub(crate) fn sizes(&self) -> Vec<usize> {
        self.shape.iter().copied().filter(|&size| size != 1).collect()
    }

    /// Some of the first dimension. The tensor must have those rows.
    pub(crate) fn rows(&self, rows: Range<usize>) -> Self {
        let mut part = self.clone();
        part.start += rows.start * self.shape[1..].iter().product::<usize>();
        part.shape[0] = rows.len();
        part
    }

    pub(crate) fn transposed(mut self) -> Self {
        if let [rows, columns] = self.shape[..] {
            (self.shape, self.is_transposed) = (vec![columns, rows], true);
        }
        self
    }

    pub(crate) fn floats(&self) -> Result<Vec<f32>, FileError> {
        let mut values = Vec::new();
        self.read(0..self.count(), &mut values)?;
        Ok(values)
    }

    /// Replaces `values` by some of the elements.
    pub(crate) fn read(&self, elements: Range<usize>, values: &mut Vec<f32>) -> Result<(), FileError> {
        if !self.is_transposed {
            return self.stored.floats_into(self.start + elements.start..self.start + elements.end, values);
        }
        let (whole, rows, columns) = (self.stored.floats(0..self.count())?, self.shape[0], self.shape[1]);
        *values = elements.map(|index| whole[index % columns * rows + index / columns]).collect();
        Ok(())
    }

    /// A transpose has to be read whole.
    pub(crate) fn is_streamed(&self) -> bool {
        !self.is_transposed
    }
}
