//! What can be wrong with a file.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::printable;

/// With its first line and its count of the rest, an error then has 20 lines.
const MOST_MISMATCHES: usize = 18;

/// A file that cannot be used. The message names the file, what was expected and what was found.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields hold")]
pub enum FileError {
    /// The file is absent or unreadable.
    #[error("cannot read {}: {source}", shown(path))]
    #[non_exhaustive]
    Read { path: PathBuf, source: std::io::Error },
    /// The file could not be written. What was there before is unchanged.
    #[error("cannot write {}: {source}", shown(path))]
    #[non_exhaustive]
    Write { path: PathBuf, source: std::io::Error },
    /// The file is not of the format that it should have.
    #[error("{}: expected {}, found {}", shown(path), printable(expected), printable(found))]
    #[non_exhaustive]
    Malformed { path: PathBuf, expected: String, found: String },
    /// One key or tensor is absent, invalid or not supported.
    #[error(
        "{}: `{}`: expected {}, found {}",
        shown(path),
        printable(key),
        printable(expected),
        printable(found)
    )]
    #[non_exhaustive]
    Value { path: PathBuf, key: String, expected: String, found: String },
    /// The file's tensors are not those of the model.
    #[error("{}: the tensors do not fit the model{}", shown(path), lines(mismatches))]
    Tensors { path: PathBuf, mismatches: Vec<Mismatch> },
}

impl FileError {
    /// A [`FileError::Read`].
    pub fn read(path: &Path, source: std::io::Error) -> Self {
        Self::Read { path: path.to_owned(), source }
    }

    /// A [`FileError::Write`].
    pub fn write(path: &Path, source: std::io::Error) -> Self {
        Self::Write { path: path.to_owned(), source }
    }

    /// A [`FileError::Malformed`].
    pub fn malformed(path: &Path, expected: impl fmt::Display, found: impl fmt::Display) -> Self {
        Self::Malformed { path: path.to_owned(), expected: expected.to_string(), found: found.to_string() }
    }

    /// A [`FileError::Value`].
    pub fn value(path: &Path, key: &str, expected: impl fmt::Display, found: impl fmt::Display) -> Self {
        let (expected, found) = (expected.to_string(), found.to_string());
        Self::Value { path: path.to_owned(), key: key.to_owned(), expected, found }
    }
}

/// One tensor on which a file and a model disagree.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields hold")]
pub enum Mismatch {
    /// The model has it and the file does not.
    #[error("missing: {0}")]
    Missing(String),
    /// The file has it and the model does not.
    #[error("unused: {0}")]
    Unused(String),
    /// The shapes differ.
    #[error("misshapen: {name}: expected {expected:?}, found {found:?}")]
    Shape { name: String, expected: Vec<usize>, found: Vec<usize> },
    /// The file's tensor does not hold floats.
    #[error("wrong type: {name}: expected F32, F16 or BF16, found {found}")]
    Type { name: String, found: String },
}

fn shown(path: &Path) -> String {
    printable(&path.display().to_string())
}

fn lines(mismatches: &[Mismatch]) -> String {
    let mut lines = String::new();
    for mismatch in mismatches.iter().take(MOST_MISMATCHES) {
        lines += &format!("\n  {}", printable(&mismatch.to_string()));
    }
    if mismatches.len() > MOST_MISMATCHES {
        lines += &format!("\n  and {} more", mismatches.len() - MOST_MISMATCHES);
    }
    lines
}
