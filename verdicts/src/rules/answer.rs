//! What a rule says of a tensor.

use crate::observation::Stage;
use crate::{DeadSlices, Verdict};

/// The evidence that a rule waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Need {
    /// A batch that gives the parameter a real gradient.
    Gradient,
    /// Batches that reach a block of it.
    Slices,
    /// Gradients with weights that were drawn anew.
    Redraws,
    /// More steps of the optimizer.
    Steps,
}

/// Why one tensor fails.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// How.
    pub verdict: Verdict,
    /// What was observed.
    pub detail: String,
    /// The kind of step that showed it, if one kind did.
    pub stage: Option<Stage>,
    /// The slices that no gradient reaches.
    pub dead: Vec<DeadSlices>,
    /// The kind of exemption that would declare it as meant.
    pub exemption: Option<Verdict>,
    /// Whether a learning rate that is still too small could explain it.
    pub(crate) may_be_warming_up: bool,
}

impl Failure {
    pub(super) fn new(verdict: Verdict, detail: impl ToString) -> Self {
        Self {
            verdict,
            detail: detail.to_string(),
            stage: None,
            dead: Vec::new(),
            exemption: None,
            may_be_warming_up: false,
        }
    }

    pub(super) fn in_stage(self, stage: &Stage) -> Self {
        Self { stage: Some(stage.clone()), ..self }
    }

    pub(super) fn unless_warming_up(self) -> Self {
        Self { may_be_warming_up: true, ..self }
    }

    pub(super) fn unless(self, exemption: Verdict) -> Self {
        Self { exemption: Some(exemption), ..self }
    }
}

pub(crate) enum Answer {
    Pass,
    /// No further evidence can lift it.
    Fail(Failure),
    /// It fails unless this evidence comes.
    Suspect(Need, Failure),
    /// This evidence could decide. Without it the parameter passes, perhaps with a note of what was not checked.
    Undecided(Need, Option<&'static str>),
    /// Without this evidence the parameter gets no verdict.
    Unjudged(Need),
    /// It is not its turn, so no later rule is asked.
    Postponed,
    NotChecked(&'static str),
}

pub(super) fn fail(verdict: Verdict, detail: impl ToString) -> Answer {
    Answer::Fail(Failure::new(verdict, detail))
}

/// The usual cause of a failure, and what to do about it.
pub(crate) struct Advice {
    pub(super) verdict: Verdict,
    pub(crate) cause: &'static str,
    pub(crate) fix: &'static str,
}
