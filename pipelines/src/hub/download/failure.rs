//! What can go wrong in a download, in words, and whether to try again.

use std::io;
use std::path::Path;
use std::time::Duration;

use gradzoo_common::files::FileError;

/// Why a step of a download failed.
pub(super) struct Failure {
    pub(super) reason: String,
    pub(super) kind: Kind,
}

/// What another try would bring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// The same again.
    Lasting,
    /// Perhaps success. The server may have said after how long.
    Passing { retry_after: Option<Duration> },
    /// Perhaps success, but the host does not answer at all, as on a machine with no network.
    NoAnswer,
}

impl Failure {
    pub(super) fn lasting(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), kind: Kind::Lasting }
    }

    pub(super) fn passing(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), kind: Kind::Passing { retry_after: None } }
    }

    pub(super) fn no_answer(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), kind: Kind::NoAnswer }
    }

    /// The repository has this in place of a model.
    pub(super) fn unusable(contents: String) -> Self {
        Self::lasting(format!("the repository has {contents}"))
    }

    pub(super) fn cannot_write(path: &Path, error: io::Error) -> Self {
        let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        let advice = if is_full { "; make room, or move the cache with HF_HUB_CACHE" } else { "" };
        Self::lasting(format!("{} cannot be written: {error}{advice}", path.display()))
    }

    /// Names the file that was on its way.
    pub(super) fn of_file(self, path: &str) -> Self {
        Self { reason: format!("the download of `{path}` failed: {}", self.reason), ..self }
    }
}

impl From<FileError> for Failure {
    fn from(error: FileError) -> Self {
        Self::lasting(error.to_string())
    }
}
