//! What can go wrong with adapters.

use gradzoo_ops::PatternError;
use gradzoo_ops::files::FileError;

/// Why adapters could not be attached, merged or removed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields hold")]
pub enum LoraError {
    /// A target does not parse.
    #[error(transparent)]
    Pattern(#[from] PatternError),
    /// An adapter file cannot be used.
    #[error(transparent)]
    File(#[from] FileError),
    /// The rank, alpha or list of targets makes no sense.
    #[error("LoRA {setting}: expected {expected}, found {found}")]
    #[non_exhaustive]
    Setting { setting: &'static str, expected: String, found: String },
    /// A target selects nothing.
    #[error(
        "the LoRA target `{pattern}` matches none of the {layers} linear and convolution layers of {scope}"
    )]
    #[non_exhaustive]
    NoMatch { pattern: String, layers: usize, scope: String },
    /// A weight can carry only one reparameterization.
    #[error("`{0}` already has an adapter or another reparameterization; merge or remove that first")]
    Occupied(String),
    /// Burn can only fold all of a module's reparameterizations at once.
    #[error("`{0}` has a reparameterization that is not one of these adapters, and that would be merged too")]
    Foreign(String),
}
