//! A file that is opened anew for each read, so that a folder may have more files than a process may hold open.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::files::error::FileError;
use crate::files::size_of_file;
use crate::files::text::lfs_pointer;

/// A file as it was when it was first opened.
#[derive(Debug)]
pub(super) struct Source {
    /// As the user wrote it.
    pub(super) path: PathBuf,
    absolute: PathBuf,
    stamp: Stamp,
}

/// What changes when a file is written to or replaced.
#[derive(Debug, PartialEq)]
struct Stamp {
    size: u64,
    modified: Option<SystemTime>,
    /// The inode and the time of its last change, which a copy cannot preserve.
    #[cfg(unix)]
    inode: (u64, i64, i64),
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;

        let found = file.metadata()?;
        Ok(Self {
            size: found.len(),
            modified: found.modified().ok(),
            #[cfg(unix)]
            inode: (found.ino(), found.ctime(), found.ctime_nsec()),
        })
    }
}

impl Source {
    pub(super) fn new(path: &Path) -> Result<Self, FileError> {
        size_of_file(path)?;
        let unreadable = |source| FileError::read(path, source);
        let stamp = File::open(path).and_then(|file| Stamp::of(&file)).map_err(unreadable)?;
        Ok(Self { path: path.to_owned(), absolute: std::path::absolute(path).map_err(unreadable)?, stamp })
    }

    pub(super) fn size(&self) -> u64 {
        self.stamp.size
    }

    /// Lets `read` use the file, and keeps its result only if the file is still the same afterwards.
    pub(super) fn with<T>(&self, read: impl FnOnce(&File) -> io::Result<T>) -> Result<T, FileError> {
        let checked = || {
            let changed = || io::Error::other("it changed while it was opened");
            if !std::fs::metadata(&self.absolute)?.is_file() {
                return Err(changed());
            }
            let file = File::open(&self.absolute)?;
            let result = read(&file);
            if Stamp::of(&file)? == self.stamp { result } else { Err(changed()) }
        };
        checked().map_err(|source| FileError::read(&self.path, source))
    }

    pub(super) fn read(&self, range: Range<u64>) -> Result<Vec<u8>, FileError> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.fill(range.start, &mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn fill(&self, start: u64, bytes: &mut [u8]) -> Result<(), FileError> {
        self.with(|mut file| {
            file.seek(SeekFrom::Start(start))?;
            file.read_exact(bytes)
        })
    }

    /// The bytes by which a format is known.
    pub(super) fn first_bytes(&self) -> Result<Vec<u8>, FileError> {
        self.read(0..self.size().min(512))
    }
}

/// Recognises what a failed download leaves in the place of weights, by its first bytes.
pub(super) fn placeholder(start: &[u8]) -> Option<&'static str> {
    if start.is_empty() { Some("an empty file") } else { lfs_pointer(start) }
}
