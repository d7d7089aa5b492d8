//! Strict reading and atomic writing of text and JSON, reading of tensors, and what can be wrong with any file.

mod error;
mod json;
mod outputs;
mod stored;
mod text;
mod write;

use std::path::Path;

pub use error::{FileError, Mismatch};
pub use json::JsonFile;
pub use outputs::check_outputs;
pub use stored::{Element, LoneArray, StoredFile, StoredTensor, write_state_dict};
pub use text::{lfs_pointer, read_text};
pub use write::{replace, write_atomically, write_json};

/// The size of a plain file. Anything else is refused, since reading a pipe could wait for ever.
pub fn size_of_file(path: &Path) -> Result<u64, FileError> {
    let found = std::fs::metadata(path).map_err(|source| FileError::read(path, source))?;
    if found.is_file() {
        Ok(found.len())
    } else {
        Err(FileError::malformed(path, "a file", "a folder or a device"))
    }
}

/// Whether the name has one of these `endings`, in either case.
pub fn ends_in(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|own| endings.iter().any(|ending| own.eq_ignore_ascii_case(ending)))
}
