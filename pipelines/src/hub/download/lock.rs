//! Lets one process download while the others that share the cache wait.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::path::Path;

use super::failure::Failure;

/// An `flock`, as huggingface_hub takes. It ends when it is dropped or its process dies, so none is ever stale.
pub(super) struct Lock {
    _file: File,
}

impl Lock {
    /// Waits for the lock, and calls `before_waiting` if another process has it.
    ///
    /// It is none where the file system has no locks, as on some clusters.
    pub(super) fn acquire(
        folder: &Path,
        name: &str,
        before_waiting: impl FnOnce(),
    ) -> Result<Option<Self>, Failure> {
        std::fs::create_dir_all(folder).map_err(|error| Failure::cannot_write(folder, error))?;
        let path = folder.join(format!("{name}.lock"));
        let file = match File::options().append(true).create(true).open(&path) {
            // Another user's file can still be locked.
            Err(error) if error.kind() == ErrorKind::PermissionDenied && path.exists() => File::open(&path),
            opened => opened,
        };
        let file = file.map_err(|error| Failure::cannot_write(&path, error))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(_)) => return Ok(None),
            Err(TryLockError::WouldBlock) => {
                before_waiting();
                file.lock().map_err(|error| Failure::cannot_write(&path, error))?;
            }
        }
        Ok(Some(Self { _file: file }))
    }
}
