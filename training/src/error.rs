//! What can go wrong in preparing or stepping a model.

use gradzoo_checkpointing::CheckpointError;
use gradzoo_lora::LoraError;
use gradzoo_ops::PatternError;
use gradzoo_ops::devices::DeviceError;
use gradzoo_ops::files::FileError;

use crate::CollectiveError;

/// Why an objective refused its batch.
pub type LossError = Box<dyn std::error::Error + Send + Sync>;

/// Why a model could not be prepared, or a step was not taken. A step that fails changes no parameter.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields hold")]
pub enum TrainError {
    /// Adapters could not be attached.
    #[error(transparent)]
    Lora(#[from] LoraError),
    /// Checkpointing could not be switched on.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    /// A pattern does not parse.
    #[error(transparent)]
    Pattern(#[from] PatternError),
    /// A file cannot be used.
    #[error(transparent)]
    File(#[from] FileError),
    /// A device cannot be used.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// The ranks lost each other.
    #[error(transparent)]
    Collective(#[from] CollectiveError),
    /// The objective refused its batch.
    #[error("the loss could not be computed: {0}")]
    Loss(#[source] LossError),
    /// A pattern of the trainable set selects nothing.
    #[error("the pattern `{0}` matches no parameter")]
    NoMatch(String),
    /// A setting makes no sense.
    #[error("{setting}: expected {expected}, found {found}")]
    #[non_exhaustive]
    Setting { setting: &'static str, expected: String, found: String },
    /// No parameter is a trainable leaf.
    #[error("no parameter is trainable; build the model on an autodiff device, and move it with `fork`")]
    NothingTrainable,
    /// Two trainable parameters are clones of one.
    #[error("`{0}` and `{1}` share one id; keep one of them and use it twice in the forward pass")]
    SharedId(String, String),
    /// The ranks do not hold the same model.
    #[error("rank {rank} has {found} where rank 0 has {expected}")]
    #[non_exhaustive]
    DifferentModels { rank: usize, expected: String, found: String },
    /// No rank's loss depends on any trainable parameter.
    #[error("no trainable parameter got a gradient: the loss is cut off from all of them")]
    NoGradients,
    /// These parameters' gradients hold an infinity or a NaN.
    #[error("the gradients of {} tensors are not finite, first `{}`", .0.len(), .0.first().map_or("", String::as_str))]
    NonFinite(Vec<String>),
    /// The loss is an infinity or a NaN, and the step [was told](crate::StepConfig::finite_loss_only) to refuse that.
    #[error("the loss is {0}")]
    NonFiniteLoss(f64),
}

impl TrainError {
    /// A [`TrainError::Setting`].
    pub fn setting(setting: &'static str, expected: impl ToString, found: impl ToString) -> Self {
        Self::Setting { setting, expected: expected.to_string(), found: found.to_string() }
    }
}

pub(crate) fn require(
    holds: bool,
    setting: &'static str,
    expected: &'static str,
    found: impl std::fmt::Debug,
) -> Result<(), TrainError> {
    if holds { Ok(()) } else { Err(TrainError::setting(setting, expected, format!("{found:?}"))) }
}
