//! Writing so that a reader, or a crash, finds either the old file or the whole new one.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::Value;

use super::FileError;

/// Writes `bytes` to `path`, atomically.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<(), FileError> {
    replace(path, |file| file.write_all(bytes))
}

/// Writes JSON for people to read, atomically, and makes its folder if that is missing.
pub fn write_json(path: &Path, value: &Value) -> Result<(), FileError> {
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder).map_err(|source| FileError::write(folder, source))?;
    }
    write_atomically(path, format!("{value:#}\n").as_bytes())
}

/// Lets `write` fill a scratch file, which then takes the place of `path`.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), FileError> {
    let fill = |file: &File| {
        let mut buffered = BufWriter::new(file);
        write(&mut buffered)?;
        buffered.flush()
    };
    let replace = || {
        // A rename would put a plain file in the place of a pipe or of /dev/stdout.
        if std::fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return fill(&File::create(path)?);
        }
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let scratch = tempfile::Builder::new().make_in(folder, |scratch| File::create_new(scratch))?;
        fill(scratch.as_file())?;
        scratch.as_file().sync_all()?;
        scratch.persist(&path).map(drop).map_err(|failure| failure.error)
    };
    replace().map_err(|source| FileError::write(path, source))
}
