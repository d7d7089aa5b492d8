//! Why the zoo's suite could not run.

use gradzoo_lora::LoraError;
use gradzoo_models::InputError;
use gradzoo_ops::PatternError;
use gradzoo_ops::devices::DeviceError;
use gradzoo_ops::files::FileError;
use gradzoo_training::TrainError;

/// Bad input or a bad selection. Findings are never errors.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ZooError {
    /// A file cannot be used.
    #[error(transparent)]
    File(#[from] FileError),
    /// A case's adapters cannot be used.
    #[error(transparent)]
    Lora(#[from] LoraError),
    /// A case's inputs do not fit its model.
    #[error(transparent)]
    Input(#[from] InputError),
    /// A device cannot be used.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// A filter does not parse.
    #[error(transparent)]
    Pattern(#[from] PatternError),
    /// A step could not be set up.
    #[error(transparent)]
    Train(#[from] TrainError),
    /// An option makes no sense, alone or with the others.
    #[error("--{option}: expected {expected}, found {found}")]
    #[non_exhaustive]
    Option {
        /// The option's name on the command line.
        option: &'static str,
        /// What it should be.
        expected: String,
        /// What it is.
        found: String,
    },
}

impl ZooError {
    pub(crate) fn option(option: &'static str, expected: impl ToString, found: impl ToString) -> Self {
        Self::Option { option, expected: expected.to_string(), found: found.to_string() }
    }
}
