//! Strict reading and atomic writing of the files that models and adapters are kept in.

mod error;
mod json;
mod raw;
mod tensors;

use std::io::Write;
use std::path::Path;

pub use error::{FileError, Mismatch};
pub use json::JsonFile;
pub use tensors::TensorFile;

/// Writes `bytes` to `path` so that a reader, or a crash, finds either the old file or the whole new one.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<(), FileError> {
    let write = || {
        // A rename would put a plain file in the place of a pipe or of /dev/stdout.
        if std::fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return std::fs::write(path, bytes);
        }
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let create = |scratch: &Path| std::fs::File::create_new(scratch);
        let mut file = tempfile::Builder::new().make_in(folder, create)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(&path).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(|source| FileError::write(path, source))
}

/// The size of a plain file. Anything else is refused, since reading a pipe could wait for ever.
fn size_of_file(path: &Path) -> Result<u64, FileError> {
    let found = std::fs::metadata(path).map_err(|source| FileError::read(path, source))?;
    if found.is_file() {
        Ok(found.len())
    } else {
        Err(FileError::malformed(path, "a file", "a folder or a device"))
    }
}
