//! Strict reading and atomic writing of the files that models and adapters are kept in.

mod error;
mod json;
mod original;
mod raw;
mod shards;
mod tensors;
mod text;
mod write;

use std::path::Path;

pub use error::{FileError, Mismatch};
pub use json::JsonFile;
#[doc(hidden)]
pub use original::OriginalNames;
pub use tensors::TensorFile;
pub use text::read_text;
pub use write::{TensorWriter, write_atomically, write_json, write_tensors};

/// The size of a plain file. Anything else is refused, since reading a pipe could wait for ever.
fn size_of_file(path: &Path) -> Result<u64, FileError> {
    let found = std::fs::metadata(path).map_err(|source| FileError::read(path, source))?;
    if found.is_file() {
        Ok(found.len())
    } else {
        Err(FileError::malformed(path, "a file", "a folder or a device"))
    }
}
