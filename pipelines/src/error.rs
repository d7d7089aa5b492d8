//! What can go wrong in fine-tuning and sampling.

use std::fmt::Display;
use std::ops::RangeInclusive;

use gradzoo_lora::LoraError;
use gradzoo_models::InputError;
use gradzoo_ops::files::FileError;
use gradzoo_training::{CollectiveError, TrainError};

use crate::hub::HubError;

/// Why a run or a sample could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields hold")]
pub enum PipelineError {
    /// A file cannot be used.
    #[error(transparent)]
    File(#[from] FileError),
    /// A name gives no model.
    #[error(transparent)]
    Hub(#[from] HubError),
    /// Adapters cannot be attached.
    #[error(transparent)]
    Lora(#[from] LoraError),
    /// An input does not fit the model.
    #[error(transparent)]
    Input(#[from] InputError),
    /// A step was not taken.
    #[error(transparent)]
    Train(#[from] TrainError),
    /// A run has taken all of its steps, and what it has made is no result.
    #[error("{0}")]
    NotLearnt(String),
    /// A setting makes no sense. It is named as on the command line.
    #[error("--{option}: expected {expected}, found {found}")]
    #[non_exhaustive]
    Option { option: String, expected: String, found: String },
}

impl From<CollectiveError> for PipelineError {
    fn from(error: CollectiveError) -> Self {
        Self::Train(error.into())
    }
}

impl PipelineError {
    /// Whether the input was sound and the model does not train: its gradients are absent, they or the loss are not
    /// finite, or it has learnt nothing.
    pub fn is_finding(&self) -> bool {
        use TrainError::{NoGradients, NonFinite, NonFiniteLoss};
        matches!(self, Self::Train(NoGradients | NonFinite(_) | NonFiniteLoss(_)) | Self::NotLearnt(_))
    }
}

pub(crate) fn refuse<T>(
    option: &str,
    expected: impl Display,
    found: impl Display,
) -> Result<T, PipelineError> {
    Err(PipelineError::Option {
        option: option.to_owned(),
        expected: expected.to_string(),
        found: found.to_string(),
    })
}

/// Refuses the first of the `options` that is given.
pub(crate) fn refuse_given<const N: usize>(
    options: [(&str, bool); N],
    expected: impl Display,
    found: impl Display,
) -> Result<(), PipelineError> {
    match options.into_iter().find(|(_, is_given)| *is_given) {
        Some((option, _)) => refuse(option, expected, found),
        None => Ok(()),
    }
}

pub(crate) fn within<T: PartialOrd + Display>(
    option: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), PipelineError> {
    if range.contains(&value) {
        Ok(())
    } else {
        refuse(option, format!("{} to {}", range.start(), range.end()), value)
    }
}
