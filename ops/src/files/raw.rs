//! The bytes of a weights file: where a tensor lies, and what a file is that does not open.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Result, Seek, SeekFrom};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use burn::store::burn_pack::{Error, Tensor as Stored};
use burn::tensor::Bytes;
use serde_json::Value;

/// The safetensors format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// Makes the `tensors` that burn-store has listed and checked read straight from their places in the file.
///
/// Its own readers parse the whole header again for each tensor, and keep all that they have read mapped.
pub(super) fn read_directly(
    path: &Path,
    tensors: &BTreeMap<String, Stored>,
) -> Result<BTreeMap<String, Stored>> {
    let (file, start) = first_bytes(path)?;
    let places = places(&file, header_size(&start).unwrap_or(0))?;
    let file = Arc::new(Mutex::new(file));
    let direct = |(name, tensor): (&String, &Stored)| {
        let &[start, end] =
            places.get(name).ok_or_else(|| std::io::Error::other("it changed while it was opened"))?;
        let (file, length) = (file.clone(), end.saturating_sub(start) as usize);
        let read = move || {
            let (mut file, mut bytes) =
                (file.lock().unwrap_or_else(PoisonError::into_inner), vec![0; length]);
            file.seek(SeekFrom::Start(start))?;
            file.read_exact(&mut bytes).map(|()| Bytes::from_bytes_vec(bytes))
        };
        let read = move || read().map_err(|error| Error::IoError(error.to_string()));
        Ok((
            name.clone(),
            Stored::deferred(name.clone(), tensor.dtype, tensor.shape.clone(), None, length, read),
        ))
    };
    tensors.iter().map(direct).collect()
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
        None => return Ok(Some("a file of another format".to_owned())),
        Some(header) => places(&file, header)?.values().fold(8 + header, |needed, &[_, end]| needed.max(end)),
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

/// Where in the file each tensor starts and ends. A header that does not parse has none.
fn places(mut file: &File, header_size: u64) -> Result<BTreeMap<String, [u64; 2]>> {
    let mut header = Vec::new();
    file.seek(SeekFrom::Start(8))?;
    file.take(header_size).read_to_end(&mut header)?;
    let entries: BTreeMap<String, Value> = serde_json::from_slice(&header).unwrap_or_default();
    let place = |(name, entry): (String, Value)| {
        let offset =
            |index: usize| Some(entry["data_offsets"][index].as_u64()?.saturating_add(8 + header_size));
        Some((name, [offset(0)?, offset(1)?]))
    };
    Ok(entries.into_iter().filter_map(place).collect())
}
