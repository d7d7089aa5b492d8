//! What the judge keeps of one tensor, and how long it waits for evidence.

use crate::facts::Facts;
use crate::rules::{Failure, Need, Seen};

/// How many times longer it waits in a model whose batches differ in what they reach.
const ROUTED: usize = 8;

#[derive(Clone, Debug, Default)]
pub(super) struct Record {
    pub(super) history: Vec<Seen>,
    pub(super) facts: Facts,
    pub(super) standing: Standing,
    /// The steps of the latest look, once it has trained.
    pub(super) recent: Vec<Seen>,
    /// The steps of a live run in which evidence could have come.
    pub(super) waited: usize,
}

/// What earlier looks at a live run have settled.
#[derive(Clone, Debug, Default)]
pub(super) enum Standing {
    #[default]
    Open,
    /// With what was not checked then.
    Trained(Vec<&'static str>),
    Failed(Failure),
}

/// The steps after which a lack of evidence is a failure.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience {
    /// For a parameter that has not been seen to train.
    pub(crate) at_first: usize,
    /// For one that has.
    pub(crate) later: usize,
}

impl Record {
    /// Whether it is too early to hold the lack of this evidence against the tensor. Only a live run has `patience`.
    pub(super) fn is_early(&self, patience: Option<Patience>, need: Need, is_routed: bool) -> bool {
        let Some(Patience { at_first, later }) = patience else {
            return false;
        };
        let (steps, patience) = match self.standing {
            Standing::Trained(_) => (&self.recent, later),
            _ => (&self.history, at_first),
        };
        let longest = if is_routed { patience.saturating_mul(ROUTED) } else { patience };
        let has_had_its_chances = need == Need::Steps
            && self.waited >= patience
            && steps.iter().filter(|seen| seen.is_real()).count() >= patience;
        self.waited < longest && !has_had_its_chances
    }
}
