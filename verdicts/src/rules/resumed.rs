//! Does a run that is saved, reloaded and resumed equal one that goes straight on? If not, the result that is kept is
//! not the one that was trained.

use super::answer::Advice;
use crate::facts::{Resumption, RunFacts};
use crate::{Finding, Verdict};

/// On a GPU, which adds in no fixed order: how far apart the two may be, as a share of their way since the save.
const DEPARTURE: f64 = 0.02;

pub(super) const ADVICE: &[Advice] = &[
    Advice {
        verdict: Verdict::ReloadDiffers,
        cause: "something that shapes the output or the update is neither a parameter nor saved with them",
        fix: "make it a `Param`, derive it from the config, or save it yourself",
    },
    Advice {
        verdict: Verdict::SaveFailed,
        cause: "the disk is full, or the store cannot hold or restore one of the tensors",
        fix: "read the error; to check another way of saving, implement `Subject::reload`",
    },
];

pub(super) fn judge(facts: &RunFacts) -> Option<Finding> {
    let (verdict, detail) = match facts.resumption.as_ref()? {
        Resumption::Same => return None,
        Resumption::Distance(share) if *share <= DEPARTURE => return None,
        Resumption::ModelNotSaved(error) => {
            (Verdict::SaveFailed, format!("the model could not be saved and loaded: {error}"))
        }
        Resumption::StateNotSaved(error) => {
            (Verdict::SaveFailed, format!("the trainer's state could not be saved and loaded: {error}"))
        }
        Resumption::TensorDiffers(name) => {
            (Verdict::ReloadDiffers, format!("`{name}` differs after the model is reloaded"))
        }
        Resumption::OutputDiffers => (
            Verdict::ReloadDiffers,
            "the output differs after the model is reloaded, although its parameters do not".to_owned(),
        ),
        Resumption::Departs(name) => {
            (Verdict::ReloadDiffers, format!("`{name}` differs some steps after resuming"))
        }
        Resumption::Distance(share) => {
            (Verdict::ReloadDiffers, format!("the weights depart by {share:.1e} of their way after resuming"))
        }
    };
    Some(Finding::of_cell(verdict, detail))
}
