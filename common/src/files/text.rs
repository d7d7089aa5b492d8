//! Text files, as editors and downloads leave them.

use std::path::Path;

use super::{FileError, size_of_file};

/// Reads at most `limit` bytes of UTF-8, with or without a byte-order mark. `kind` is what errors call it.
pub fn read_text(path: &Path, kind: &str, limit: u64) -> Result<String, FileError> {
    let size = size_of_file(path)?;
    if size > limit {
        return Err(FileError::malformed(path, format!("at most {limit} bytes of {kind}"), size));
    }
    let bytes = std::fs::read(path).map_err(|source| FileError::read(path, source))?;
    let refuse = |found: String| FileError::malformed(path, format!("{kind} in UTF-8"), found);
    if bytes.starts_with(b"\xff\xfe")
        || bytes.starts_with(b"\xfe\xff")
        || bytes.get(..2).is_some_and(|start| start.contains(&0))
    {
        return Err(refuse("UTF-16".to_owned()));
    }
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(FileError::malformed(path, kind, "a Git LFS pointer; run `git lfs pull`"));
    }
    match std::str::from_utf8(&bytes) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) => Err(refuse(format!("another encoding, at byte {}", error.valid_up_to()))),
    }
}
