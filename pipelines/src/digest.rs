//! The hash of a file.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use gradzoo_ops::files::FileError;
use xxhash_rust::xxh3::Xxh3;

pub(crate) fn hash_of(path: &Path) -> Result<u128, FileError> {
    let read = || {
        let (mut file, mut hash) = (BufReader::new(File::open(path)?), Xxh3::new());
        while !file.fill_buf()?.is_empty() {
            hash.update(file.buffer());
            file.consume(file.buffer().len());
        }
        Ok(hash.digest128())
    };
    read().map_err(|source| FileError::read(path, source))
}
