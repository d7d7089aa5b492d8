//! Bad input.

use gradzoo_common::PatternError;
use gradzoo_common::files::FileError;

/// Bad input. Findings are never errors.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AuditError {
    /// A file cannot be used.
    #[error(transparent)]
    File(#[from] FileError),
    /// A pattern does not parse.
    #[error(transparent)]
    Pattern(#[from] PatternError),
    /// A pattern selects nothing.
    #[error("the pattern `{0}` matches no tensor")]
    NoMatch(String),
}
