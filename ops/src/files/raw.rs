//! The bytes of a weights file: where a tensor lies, and what a file is that does not open.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Result, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use serde_json::Value;

/// The safetensors format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// The data of a safetensors file that burn-store has checked.
///
/// Its own readers parse the whole header again for each tensor, and keep all that they have read mapped.
pub(super) struct Contents {
    file: Mutex<File>,
    places: BTreeMap<String, [u64; 2]>,
    pub(super) metadata: BTreeMap<String, String>,
}

impl Contents {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let (file, start) = first_bytes(path)?;
        let size = header_size(&start).unwrap_or(0);
        let mut entries = entries(&file, size)?;
        let metadata = entries.remove("__metadata__").and_then(|notes| serde_json::from_value(notes).ok());
        Ok(Self {
            places: places(entries, size),
            metadata: metadata.unwrap_or_default(),
            file: Mutex::new(file),
        })
    }

    /// Some of the bytes of the tensor that the file calls `name`.
    pub(super) fn read(&self, name: &str, range: Range<usize>) -> Result<Vec<u8>> {
        let [start, _] =
            self.places.get(name).ok_or_else(|| std::io::Error::other("it changed while it was opened"))?;
        let (mut file, mut bytes) =
            (self.file.lock().unwrap_or_else(PoisonError::into_inner), vec![0; range.len()]);
        file.seek(SeekFrom::Start(start + range.start as u64))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

/// Recognises what a failed download leaves in the place of weights.
pub(super) fn placeholder(path: &Path) -> Result<Option<String>> {
    Ok(match &first_bytes(path)?.1[..] {
        b"" => Some("an empty file".to_owned()),
        b"version h" => Some("a Git LFS pointer; run `git lfs pull`".to_owned()),
        _ => None,
    })
}

/// Says in plain words why a file of this `size` is no safetensors file, if it is for one of the usual reasons.
pub(super) fn diagnose(path: &Path, size: u64) -> Result<Option<String>> {
    if let Some(found) = placeholder(path)? {
        return Ok(Some(found));
    }
    let (file, start) = first_bytes(path)?;
    let needed = match header_size(&start) {
        None if size < 9 => 10,
        None if start[8] == b'{' => {
            return Ok(Some(format!("a header of more than the {MAX_HEADER} bytes that it may have")));
        }
        None => return Ok(Some("a file of another format".to_owned())),
        Some(header) => places(entries(&file, header)?, header)
            .values()
            .fold(8 + header, |needed, &[_, end]| needed.max(end)),
    };
    Ok((size < needed).then(|| format!("a truncated one: {size} bytes of at least {needed}")))
}

/// The first nine bytes, and the file open behind them.
fn first_bytes(path: &Path) -> Result<(File, Vec<u8>)> {
    let (file, mut start) = (File::open(path)?, Vec::new());
    (&file).take(9).read_to_end(&mut start)?;
    Ok((file, start))
}

fn header_size(start: &[u8]) -> Option<u64> {
    let (length, opening) = start.split_first_chunk()?;
    let opens_json = opening.first().is_some_and(|byte| *byte == b'{' || byte.is_ascii_whitespace());
    Some(u64::from_le_bytes(*length)).filter(|&length| opens_json && length <= MAX_HEADER)
}

/// A header that does not parse has none.
fn entries(mut file: &File, header_size: u64) -> Result<BTreeMap<String, Value>> {
    let mut header = Vec::new();
    file.seek(SeekFrom::Start(8))?;
    file.take(header_size).read_to_end(&mut header)?;
    Ok(serde_json::from_slice(&header).unwrap_or_default())
}

/// Where in the file each tensor starts and ends.
fn places(entries: BTreeMap<String, Value>, header_size: u64) -> BTreeMap<String, [u64; 2]> {
    let place = |(name, entry): (String, Value)| {
        let offset =
            |index: usize| Some(entry["data_offsets"][index].as_u64()?.saturating_add(8 + header_size));
        Some((name, [offset(0)?, offset(1)?]))
    };
    entries.into_iter().filter_map(place).collect()
}
