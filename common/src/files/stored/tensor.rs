//! One tensor of a file, read when asked for.

use std::fmt;
use std::io::Read;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use super::element::Element;
use super::source::Source;
use crate::files::error::FileError;

/// No framework has more dimensions.
pub(super) const MAX_RANK: usize = 64;

/// A handle to a tensor in a file. It is cheap to clone, and holds no file open.
#[derive(Clone, Debug)]
pub struct StoredTensor(Arc<Entry>);

/// The bytes in a file of which a tensor is a view.
#[derive(Clone, Copy, Debug)]
pub(super) enum Storage {
    /// They lie in the file as they are, from this position on.
    Plain(u64),
    /// They are the compressed entry of a zip archive with this index.
    Compressed(usize),
}

/// Which elements of its storage a tensor has.
#[derive(Clone, Debug)]
pub(super) struct View {
    pub(super) element: Element,
    pub(super) shape: Vec<usize>,
    /// The first element.
    pub(super) offset: usize,
    /// None if the elements follow each other in row-major order.
    pub(super) strides: Option<Vec<usize>>,
}

struct Entry {
    name: String,
    /// The length of [`StoredTensor::holder`].
    holder: usize,
    source: Arc<Source>,
    storage: Storage,
    view: View,
    /// What cannot be read in pieces is kept from the first piece to the last.
    kept: Mutex<Option<Vec<u8>>>,
}

impl View {
    /// How many elements of the storage it spans, from its first to its last. None if that overflows.
    pub(super) fn span(&self) -> Option<usize> {
        let count = self.shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size))?;
        let Some(strides) = self.strides.as_ref().filter(|_| count > 0) else { return Some(count) };
        let mut span: usize = 1;
        for (size, stride) in self.shape.iter().zip(strides) {
            span = span.checked_add((size - 1).checked_mul(*stride)?)?;
        }
        Some(span)
    }
}

impl StoredTensor {
    /// The caller has checked that the view lies within the storage.
    pub(super) fn new(name: String, source: &Arc<Source>, storage: Storage, view: View) -> Self {
        Self(Arc::new(Entry {
            name,
            holder: 0,
            source: source.clone(),
            storage,
            view,
            kept: Mutex::new(None),
        }))
    }

    /// For a handle that has not been cloned yet.
    pub(super) fn held_by(mut self, holder: usize) -> Self {
        if let Some(entry) = Arc::get_mut(&mut self.0) {
            entry.holder = holder;
        }
        self
    }

    /// The start of its name that leads to the dict or the model that holds it in a PyTorch file, such as
    /// `state_dict.`. It is empty at the top level, and in a safetensors file.
    pub fn holder(&self) -> &str {
        &self.0.name[..self.0.holder]
    }

    /// What the file calls it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The type of its elements.
    pub fn element(&self) -> Element {
        self.0.view.element
    }

    /// Its shape. A scalar's is empty.
    pub fn shape(&self) -> &[usize] {
        &self.0.view.shape
    }

    /// Reads some elements, counted in row-major order, as they are stored: little-endian.
    ///
    /// It is an error if the file has changed since it was opened.
    pub fn bytes(&self, elements: Range<usize>) -> Result<Vec<u8>, FileError> {
        let Entry { storage, view, kept, .. } = &*self.0;
        let (count, size) = (view.shape.iter().product::<usize>(), view.element.size());
        self.check(&elements)?;
        if elements.is_empty() {
            return Ok(Vec::new());
        }
        if let (Storage::Plain(_), None) = (storage, &view.strides) {
            return self.read_storage(view.offset + elements.start..view.offset + elements.end);
        }
        let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
        let whole = match kept.take() {
            Some(whole) => whole,
            None => self.read_storage(view.offset..view.offset + view.span().unwrap_or(0))?,
        };
        let bytes = match &view.strides {
            None => whole[elements.start * size..elements.end * size].to_vec(),
            Some(strides) => gather(&whole, view, strides, elements.clone()),
        };
        if elements.end < count {
            *kept = Some(whole);
        }
        Ok(bytes)
    }

    /// Reads some elements of any float type as `f32`.
    pub fn floats(&self, elements: Range<usize>) -> Result<Vec<f32>, FileError> {
        let mut values = Vec::new();
        self.floats_into(elements, &mut values)?;
        Ok(values)
    }

    /// Like [`floats`](Self::floats), but replaces `values`. With many pieces that is several times as fast.
    pub fn floats_into(&self, elements: Range<usize>, values: &mut Vec<f32>) -> Result<(), FileError> {
        let Entry { name, source, storage, view, .. } = &*self.0;
        if !view.element.is_float() {
            return Err(FileError::value(&source.path, name, "a tensor of floats", view.element));
        }
        self.check(&elements)?;
        let is_as_in_memory =
            view.element == Element::F32 && view.strides.is_none() && cfg!(target_endian = "little");
        if let Storage::Plain(position) = storage
            && is_as_in_memory
            && !elements.is_empty()
        {
            values.resize(elements.len(), 0.0);
            let start = position + 4 * (view.offset + elements.start) as u64;
            return source.fill(start, bytemuck::cast_slice_mut(values));
        }
        let bytes = self.bytes(elements.clone())?;
        values.resize(elements.len(), 0.0);
        view.element.widen(&bytes, values);
        Ok(())
    }

    fn check(&self, elements: &Range<usize>) -> Result<(), FileError> {
        let count: usize = self.shape().iter().product();
        if elements.start > elements.end || elements.end > count {
            return Err(FileError::value(
                &self.0.source.path,
                self.name(),
                format!("the elements {elements:?}"),
                count,
            ));
        }
        Ok(())
    }

    fn read_storage(&self, elements: Range<usize>) -> Result<Vec<u8>, FileError> {
        let size = self.element().size() as u64;
        let (start, end) = (elements.start as u64 * size, elements.end as u64 * size);
        match self.0.storage {
            Storage::Plain(position) => self.0.source.read(position + start..position + end),
            Storage::Compressed(index) => self.0.source.with(|file| {
                let mut archive = zip::ZipArchive::new(std::io::BufReader::new(file))?;
                let mut entry = archive.by_index(index)?;
                std::io::copy(&mut (&mut entry).take(start), &mut std::io::sink())?;
                let mut bytes = Vec::new();
                if entry.take(end - start).read_to_end(&mut bytes)? as u64 != end - start {
                    return Err(std::io::ErrorKind::UnexpectedEof.into());
                }
                Ok(bytes)
            }),
        }
    }
}

/// Picks the `elements` of a view such as a transpose from the bytes that it spans.
fn gather(whole: &[u8], view: &View, strides: &[usize], elements: Range<usize>) -> Vec<u8> {
    let size = view.element.size();
    let mut bytes = Vec::with_capacity(elements.len() * size);
    for element in elements {
        let (mut rest, mut place) = (element, 0);
        for (length, stride) in view.shape.iter().zip(strides).rev() {
            place += rest % length * stride;
            rest /= length;
        }
        bytes.extend_from_slice(&whole[place * size..][..size]);
    }
    bytes
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {} {:?}", self.name, self.view.element, self.view.shape)
    }
}
