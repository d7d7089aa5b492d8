//! Why a cell ends before all of its parameters are judged.

use gradzoo_checkpointing::CheckpointError;
use gradzoo_lora::LoraError;
use gradzoo_training::TrainError;
use gradzoo_verdicts::{DeclarationError, Finding, Verdict};

pub(super) enum Stop {
    /// It does not apply.
    Skip(String),
    /// It applies, and cannot be judged.
    GiveUp(String),
    Fail(Finding),
    Error(TrainError),
}

impl From<TrainError> for Stop {
    fn from(error: TrainError) -> Self {
        let verdict = match &error {
            TrainError::NoMatch(_)
            | TrainError::Lora(LoraError::NoMatch { .. })
            | TrainError::Checkpoint(CheckpointError::NoMatch { .. }) => Verdict::EmptySelection,
            TrainError::Collective(_) => Verdict::LostRank,
            _ => return Self::Error(error),
        };
        Self::Fail(Finding::of_cell(verdict, error))
    }
}

impl From<DeclarationError> for Stop {
    fn from(error: DeclarationError) -> Self {
        match error {
            DeclarationError::Pattern(error) => Self::Error(error.into()),
            DeclarationError::NoSuchRow(..) => {
                Self::Error(TrainError::setting("`only_rows`", "rows that the parameter has", error))
            }
            _ => Self::Fail(Finding::of_cell(Verdict::EmptySelection, error)),
        }
    }
}

impl Stop {
    /// The ranks' results, or why they stopped. Those that only lost another are not the cause.
    pub(super) fn first_cause<T>(results: Vec<Result<T, Self>>) -> Result<Vec<T>, Self> {
        let (echoes, others): (Vec<_>, Vec<_>) = results.into_iter().partition(|result| match result {
            Err(Self::Fail(finding)) => finding.kind() == Verdict::LostRank,
            _ => false,
        });
        others.into_iter().chain(echoes).collect()
    }

    pub(super) fn from_panic(payload: Box<dyn std::any::Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Self::Fail(Finding::of_cell(Verdict::Panic, text))
    }
}
