//! The bytes of a weights file: where a tensor lies, and what a file is that does not open.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Result, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use safetensors::tensor::Metadata;

use super::lfs_pointer;

/// The safetensors format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// The data of a safetensors file that burn-store has checked.
///
/// Its own readers parse the whole header again for each tensor, and keep all that they have read mapped.
pub(super) struct Contents {
    file: Mutex<File>,
    header: Metadata,
    /// Where the tensors' bytes begin.
    start: u64,
    pub(super) metadata: BTreeMap<String, String>,
}

impl Contents {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let (file, start) = first_bytes(path)?;
        let size = header_size(&start).unwrap_or(0);
        let header = read_header(&file, size)?;
        let metadata = header.metadata().clone().into_iter().flatten().collect();
        Ok(Self { header, start: 8 + size, metadata, file: Mutex::new(file) })
    }

    /// Some of the bytes of the tensor that the file calls `name`.
    pub(super) fn read(&self, name: &str, range: Range<usize>) -> Result<Vec<u8>> {
        let tensor =
            self.header.info(name).ok_or_else(|| std::io::Error::other("it changed while it was opened"))?;
        let (mut file, mut bytes) =
            (self.file.lock().unwrap_or_else(PoisonError::into_inner), vec![0; range.len()]);
        file.seek(SeekFrom::Start(self.start + (tensor.data_offsets.0 + range.start) as u64))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

/// Recognises what a failed download leaves in the place of weights.
pub(super) fn placeholder(path: &Path) -> Result<Option<String>> {
    let (_, start) = first_bytes(path)?;
    Ok(if start.is_empty() { Some("an empty file") } else { lfs_pointer(&start) }.map(str::to_owned))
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
        // A header that does not parse may be cut short itself.
        Some(header) => {
            (8 + header).saturating_add(read_header(&file, header).map_or(0, |own| own.data_len() as u64))
        }
    };
    Ok((size < needed).then(|| format!("a truncated one: {size} bytes of at least {needed}")))
}

/// The first few bytes, and the file open behind them.
fn first_bytes(path: &Path) -> Result<(File, Vec<u8>)> {
    let (file, mut start) = (File::open(path)?, Vec::new());
    (&file).take(32).read_to_end(&mut start)?;
    Ok((file, start))
}

fn header_size(start: &[u8]) -> Option<u64> {
    let (length, opening) = start.split_first_chunk()?;
    let opens_json = opening.first().is_some_and(|byte| *byte == b'{' || byte.is_ascii_whitespace());
    Some(u64::from_le_bytes(*length)).filter(|&length| opens_json && length <= MAX_HEADER)
}

fn read_header(mut file: &File, size: u64) -> Result<Metadata> {
    let mut header = Vec::new();
    file.seek(SeekFrom::Start(8))?;
    file.take(size).read_to_end(&mut header)?;
    Ok(serde_json::from_slice(&header)?)
}
