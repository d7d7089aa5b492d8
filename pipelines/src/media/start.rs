//! How a file begins, which says more of its kind than its name does.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use gradzoo_common::files::{lfs_pointer, size_of_file};
use gradzoo_ops::files::FileError;

/// Refuses what only stands in for a file of the `expected` kind.
pub(super) fn first_bytes(path: &Path, expected: &str) -> Result<Vec<u8>, FileError> {
    size_of_file(path)?;
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(64).read_to_end(&mut start));
    read.map_err(|source| FileError::read(path, source))?;
    match lfs_pointer(&start).or(start.is_empty().then_some("an empty file")) {
        Some(found) => Err(FileError::malformed(path, expected, found)),
        None => Ok(start),
    }
}
