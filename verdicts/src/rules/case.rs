//! What a rule is shown of a tensor.

use crate::facts::{Facts, RunFacts};
use crate::observation::{Effect, Observation, Signal, Stage};
use crate::{Declared, Verdict};

/// One tensor in one step.
#[derive(Clone, Debug)]
pub(crate) struct Seen {
    pub(crate) stage: Stage,
    /// Of the step within its stage, from 1.
    pub(crate) number: usize,
    pub(crate) observation: Observation,
}

impl Seen {
    pub(crate) fn is_real(&self) -> bool {
        self.observation.signal == Signal::Real
    }

    pub(super) fn effect(&self) -> Option<Effect> {
        self.observation.update.map(|update| update.effect)
    }

    /// Whether a real gradient moved the weight.
    pub(crate) fn has_moved(&self) -> bool {
        self.is_real() && self.effect() == Some(Effect::Moved)
    }
}

/// All that is known about one tensor.
pub(crate) struct Case<'a> {
    pub(crate) param: &'a Declared,
    pub(crate) history: &'a [Seen],
    /// Whether an earlier look at a live run has shown that it trains. The history then ends with that look.
    pub(crate) has_trained: bool,
    /// The steps of the latest look since.
    pub(crate) recent: &'a [Seen],
    pub(crate) facts: &'a Facts,
    pub(crate) run: &'a RunFacts,
    /// Whether the model's batches differ in what they reach.
    pub(crate) is_routed: bool,
    /// Whether it must keep its bits.
    pub(crate) is_frozen: bool,
    /// An exemption of its own that none of the parameters under it needs.
    pub(crate) idle_exemption: Option<Verdict>,
}

impl<'a> Case<'a> {
    /// The steps that are still to be judged.
    pub(super) fn latest(&self) -> &'a [Seen] {
        if self.has_trained { self.recent } else { self.history }
    }

    /// The most that any of its gradients has been.
    pub(super) fn best_signal(&self) -> Signal {
        self.history.iter().map(|seen| seen.observation.signal).max().unwrap_or_default()
    }

    pub(super) fn is_live(&self) -> bool {
        self.history.first().is_some_and(|seen| seen.stage == Stage::Live)
    }
}
