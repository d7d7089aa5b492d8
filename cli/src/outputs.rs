//! Where a sample goes if no output is named.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use gradzoo_ops::files::FileError;

/// Makes the first of `sample.ENDING`, `sample-2.ENDING` and so on that does not exist, so that no other run takes it.
pub(crate) fn claim_sample(ending: &str) -> Result<PathBuf, FileError> {
    let mut path = PathBuf::from(format!("sample.{ending}"));
    for number in 2.. {
        match File::create_new(&path) {
            Ok(_) => break,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                path = format!("sample-{number}.{ending}").into()
            }
            Err(error) => return Err(FileError::write(&path, error)),
        }
    }
    Ok(path)
}

/// Refuses a current folder in which no file can be made.
pub(crate) fn check_current_folder() -> Result<(), FileError> {
    tempfile::tempfile_in(".").map(drop).map_err(|source| FileError::write(Path::new("."), source))
}
