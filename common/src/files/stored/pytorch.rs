//! The two containers of `torch.save`: a zip archive, and before PyTorch 1.6 a row of pickles and storages.
//!
//! `pytorch-reader` does not serve here. It refuses 8-bit floats and the dict keys in a Lightning checkpoint,
//! reads only whole tensors, and holds each file open.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufReader, Error, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use zip::{CompressionMethod, ZipArchive};

use super::numpy;
use super::pickle::{Object, Pickle};
use super::source::{Source, placeholder};
use super::state_dict::{self, Described};
use super::tensor::{Storage, StoredTensor};
use crate::files::error::FileError;

/// The pickle describes the tensors and does not hold them.
const MAX_PICKLE: u64 = 100 << 20;
/// An expanded view repeats its storage. It may have this many bytes more than that.
const MAX_REPEATED: usize = 1 << 28;
/// The number in the first pickle of the older container.
const MAGIC: [u8; 10] = [0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19];
const WHOLE_FILE: &str = "a whole file from `torch.save`";

struct Container {
    pickle: Pickle,
    /// Each storage and its size in bytes, by its key.
    storages: HashMap<String, (Storage, u64)>,
}

pub(super) struct Contents {
    pub(super) tensors: Vec<StoredTensor>,
    pub(super) metadata: BTreeMap<String, String>,
    pub(super) unsupported: Vec<String>,
}

/// Refuses a file that holds anything but dense tensors of real numbers in a dictionary.
pub(super) fn open_whole(path: &Path) -> Result<Contents, FileError> {
    let contents = open(path)?;
    let cause = match contents.unsupported.first().map(String::as_str) {
        None => return Ok(contents),
        Some("") => "it holds no dictionary of tensors".to_owned(),
        Some(name) => format!("`{name}` is not a dense tensor of real numbers"),
    };
    Err(FileError::malformed(path, WHOLE_FILE, format!("one that cannot be read ({cause})")))
}

pub(super) fn open(path: &Path) -> Result<Contents, FileError> {
    let (source, container) = open_container(path)?;
    let (pickle, unreadable) = (&container.pickle, |error| unreadable(path, error));
    let found = state_dict::tensors(pickle).map_err(unreadable)?;
    let tensors = container.handles(&source, found.tensors).map_err(unreadable)?;
    let (mut metadata, mut bytes) = (BTreeMap::new(), 0);
    for &[key, value] in pickle.items(pickle.root) {
        let (Some(key), Some(value)) = (pickle.text(key), pickle.text(value)) else { continue };
        // One string can be referred to many times.
        bytes += (key.len() + value.len()) as u64;
        if bytes > MAX_PICKLE {
            return Err(unreadable(Error::other(format!("its strings have more than {MAX_PICKLE} bytes"))));
        }
        metadata.insert(key.to_owned(), value.to_owned());
    }
    Ok(Contents { tensors, metadata, unsupported: found.unsupported })
}

/// What a file holds whose root need not be a dictionary.
pub(super) enum Lone {
    None,
    Array { shape: Vec<usize>, values: Vec<f32> },
    Tensors(Vec<StoredTensor>),
}

pub(super) fn open_lone(path: &Path) -> Result<Lone, FileError> {
    let (source, container) = open_container(path)?;
    let pickle = &container.pickle;
    if let Object::None = pickle.objects[pickle.root] {
        return Ok(Lone::None);
    }
    if let Some((shape, values)) = numpy::floats(pickle) {
        return Ok(Lone::Array { shape, values });
    }
    let tensors = state_dict::tensors_under_any_root(pickle)
        .and_then(|found| container.handles(&source, found.tensors));
    tensors.map(Lone::Tensors).map_err(|error| unreadable(path, error))
}

fn open_container(path: &Path) -> Result<(Arc<Source>, Container), FileError> {
    let source = Arc::new(Source::new(path)?);
    let start = source.first_bytes()?;
    if let Some(found) = placeholder(&start) {
        return Err(FileError::malformed(path, WHOLE_FILE, found));
    }
    let container = source.with(|file| Ok(read_container(file, &start, source.size())))?;
    Ok((source, container.map_err(|error| unreadable(path, error))?))
}

fn unreadable(path: &Path, error: Error) -> FileError {
    FileError::malformed(path, WHOLE_FILE, format!("one that cannot be read ({error})"))
}

impl Container {
    fn handles(
        &self,
        source: &Arc<Source>,
        described: BTreeMap<String, Described>,
    ) -> io::Result<Vec<StoredTensor>> {
        let mut tensors = Vec::new();
        for (name, tensor) in described {
            let stored = self.storages.get(&tensor.key).filter(|(_, size)| fits(&tensor, *size));
            let Some(&(storage, _)) = stored else {
                return Err(Error::other(format!("it lacks data of `{name}`")));
            };
            tensors.push(StoredTensor::new(name, source, storage, tensor.view).held_by(tensor.holder));
        }
        Ok(tensors)
    }
}

/// Whether a tensor lies within a storage of `size` bytes.
fn fits(Described { view, .. }: &Described, size: u64) -> bool {
    let Some(span) = view.span() else { return false };
    let count: usize = view.shape.iter().product();
    let end = span.checked_add(view.offset).and_then(|end| end.checked_mul(view.element.size()));
    let repeated = count.saturating_sub(span).saturating_mul(view.element.size());
    count == 0 || (end.is_some_and(|end| end as u64 <= size) && repeated <= MAX_REPEATED)
}

fn read_container(file: &File, start: &[u8], size: u64) -> io::Result<Container> {
    if start.starts_with(b"PK") {
        read_zip(BufReader::new(file), size)
    } else if start.windows(MAGIC.len()).take(32).any(|bytes| bytes == MAGIC) {
        read_legacy(BufReader::new(file), size)
    } else if start.get(257..262) == Some(b"ustar") {
        Err(Error::other("it is a tar archive, as PyTorch 0.1 wrote them; save it again with a newer one"))
    } else {
        Err(Error::other("it begins like no PyTorch file"))
    }
}

fn read_zip(file: BufReader<&File>, size: u64) -> io::Result<Container> {
    let mut archive = ZipArchive::new(file)?;
    let mut entries = HashMap::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index)?;
        let storage = match (entry.compression(), entry.data_start()) {
            (CompressionMethod::Stored, Some(start)) if start.saturating_add(entry.size()) <= size => {
                Storage::Plain(start)
            }
            (CompressionMethod::Stored, _) => return Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Storage::Compressed(index),
        };
        entries
            .insert(String::from_utf8_lossy(entry.name_raw()).into_owned(), (index, storage, entry.size()));
    }
    // All entries are in one folder, which has the name that the file was saved under.
    let folders = entries.keys().filter_map(|name| name.strip_suffix("data.pkl"));
    let folder = folders.min_by_key(|folder| (folder.len(), *folder));
    let folder = folder.ok_or_else(|| Error::other("its archive has no data.pkl"))?;
    let mut read = |name: &str| -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if let Some(&(index, ..)) = entries.get(&format!("{folder}{name}")) {
            archive.by_index(index)?.take(MAX_PICKLE).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    };
    if read("byteorder")?.starts_with(b"big") {
        return Err(big_endian());
    }
    let pickle = Pickle::read(read("data.pkl")?.as_slice())?;
    let (data, mut storages) = (format!("{folder}data/"), HashMap::new());
    for (name, &(_, storage, size)) in &entries {
        if let Some(key) = name.strip_prefix(&data) {
            storages.insert(key.to_owned(), (storage, size));
        }
    }
    Ok(Container { pickle, storages })
}

fn read_legacy(mut file: BufReader<&File>, size: u64) -> io::Result<Container> {
    let mut next = || Pickle::read((&mut file).take(MAX_PICKLE));
    let (_magic, _version, system, pickle, keys) = (next()?, next()?, next()?, next()?, next()?);
    let order = system.item(system.root, "little_endian").map(|id| &system.objects[id]);
    if !matches!(order, Some(Object::Bool(true))) {
        return Err(big_endian());
    }
    let ids = (0..pickle.objects.len()).filter_map(|id| state_dict::storage_id(&pickle, id));
    let elements: HashMap<_, _> = ids.map(|id| (id.key, id.element)).collect();

    // Each storage follows the count of its elements.
    let mut storages = HashMap::new();
    for &key in keys.list(keys.root).unwrap_or(&[]) {
        let key = keys.text(key).unwrap_or("");
        let Some(Some(element)) = elements.get(key) else {
            return Err(Error::other("it has a storage of an unknown type"));
        };
        let mut count = [0; 8];
        file.read_exact(&mut count)?;
        let start = file.stream_position()?;
        let bytes = u64::from_le_bytes(count).saturating_mul(element.size() as u64);
        if start.saturating_add(bytes) > size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        file.seek_relative(bytes as i64)?;
        storages.insert(key.to_owned(), (Storage::Plain(start), bytes));
    }
    Ok(Container { pickle, storages })
}

fn big_endian() -> Error {
    Error::other("it was saved on a big-endian machine")
}
