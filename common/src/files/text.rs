//! Text files, as editors and downloads leave them.

use std::path::Path;

use super::{FileError, size_of_file};

/// Reads at most `limit` bytes of UTF-8, or of UTF-16 with a byte-order mark. `kind` is what errors call it.
pub fn read_text(path: &Path, kind: &str, limit: u64) -> Result<String, FileError> {
    let size = size_of_file(path)?;
    if size > limit {
        return Err(FileError::malformed(path, format!("at most {limit} bytes of {kind}"), size));
    }
    let bytes = std::fs::read(path).map_err(|source| FileError::read(path, source))?;
    if let Some(found) = lfs_pointer(&bytes) {
        return Err(FileError::malformed(path, kind, found));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        let expected = format!("{kind} in UTF-8, or in UTF-16 with a byte-order mark");
        return Err(FileError::malformed(path, expected, "another encoding"));
    }
    Ok(text.into_owned())
}

/// What to tell the user if a file that begins with these bytes is what Git leaves in the place of a large one.
pub fn lfs_pointer(start: &[u8]) -> Option<&'static str> {
    start.starts_with(b"version https://git-lfs").then_some("a Git LFS pointer; run `git lfs pull`")
}
