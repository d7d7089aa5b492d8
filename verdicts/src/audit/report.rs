//! The result of an audit.

use std::collections::BTreeSet;

use super::facts::{Role, Tensor, Weights};
use super::rules::{self, Answer};
use super::state::State;
use crate::names::{describe, grouped};

/// The state of every tensor. It displays as the text for a terminal, and with `{:#}` lists each failed tensor too.
#[derive(Clone, Debug)]
pub struct Audit {
    pub(super) weights: Weights,
    /// One for each tensor.
    pub(super) answers: Vec<Answer>,
}

/// The tensors of one state that it means the same for.
pub(super) struct Cause<'a> {
    pub(super) meaning: &'a str,
    pub(super) names: Vec<&'a str>,
    /// The names in a few lines.
    pub(super) lines: Vec<String>,
}

impl Audit {
    /// Asks the rules about what was measured.
    pub fn judge(weights: Weights) -> Self {
        Self { answers: rules::judge(&weights), weights }
    }

    /// Whether no tensor has a failing state.
    pub fn passed(&self) -> bool {
        self.answers.iter().all(|answer| !answer.state.is_failure())
    }

    /// The names of the tensors in this state, sorted.
    pub fn tensors_with(&self, state: State) -> Vec<&str> {
        self.with(state).map(|(tensor, _)| tensor.name.as_str()).collect()
    }

    /// What was measured.
    pub fn facts(&self) -> &Weights {
        &self.weights
    }

    fn with(&self, state: State) -> impl Iterator<Item = (&Tensor, &Answer)> {
        self.weights.tensors.iter().zip(&self.answers).filter(move |(_, answer)| answer.state == state)
    }

    pub(super) fn states(&self) -> BTreeSet<State> {
        self.answers.iter().map(|answer| answer.state).collect()
    }

    /// The tensors that could have had this state.
    fn candidates(&self, state: State) -> impl Iterator<Item = &str> {
        let could = move |tensor: &&Tensor| state != State::ZeroUp || tensor.role == Role::StartsAtZero;
        self.weights.tensors.iter().filter(could).map(|tensor| tensor.name.as_str())
    }

    /// Such as `zero-up: 8 of 90`.
    pub(super) fn headline(&self, state: State) -> String {
        format!("{state}: {} of {}", self.with(state).count(), self.candidates(state).count())
    }

    pub(super) fn causes(&self, state: State) -> Vec<Cause<'_>> {
        let mut causes = Vec::new();
        for (meaning, members) in grouped(self.with(state), |(_, answer)| answer.meaning.as_str()) {
            let names = members.iter().map(|(tensor, _)| tensor.name.as_str()).collect();
            let mut lines = Vec::new();
            for (component, members) in grouped(members, |(tensor, _)| tensor.component) {
                let place = component.map(|component| format!("in {component}: ")).unwrap_or_default();
                let names: Vec<_> = members.iter().map(|(tensor, _)| tensor.name.as_str()).collect();
                lines.extend(
                    describe(&names, self.candidates(state)).iter().map(|line| format!("{place}{line}")),
                );
            }
            causes.push(Cause { meaning, names, lines });
        }
        causes
    }

    /// Such as `3 not-moved, 5 moved`.
    pub(super) fn totals(&self) -> String {
        let total = |state: State| format!("{} {state}", self.with(state).count());
        Vec::from_iter(self.states().into_iter().map(total)).join(", ")
    }

    pub(super) fn not_checked(&self) -> &'static str {
        let tensors = &self.weights.tensors;
        if self.weights.is_comparison {
            "whether what moved had the right gradients"
        } else if tensors.iter().any(|tensor| matches!(tensor.role, Role::StartsAtZero | Role::StartsAtOne)) {
            "whether anything moved that does not start at zero; give the weights from before training too"
        } else {
            "whether it trained. One file alone cannot show that a full model trained; give the weights from before training too"
        }
    }
}
