//! What the other parameters say about one that a batch has missed.

use std::collections::HashSet;

use super::roles::{self, kind_of};
use crate::Judge;
use crate::names::layer_of;

#[derive(Default)]
pub(super) struct Peers {
    /// Those that a batch has missed while it reached another of their kind.
    passed_over: HashSet<String>,
    /// The kinds of which one has been passed over, and then reached again.
    routed_kinds: HashSet<String>,
}

impl Peers {
    /// Takes the trainable parameters that one batch has `reached`, and the watched ones that it has `missed`.
    pub(super) fn show(&mut self, reached: &[&str], missed: &[&str], judge: &mut Judge) {
        if !self.passed_over.is_empty() {
            for name in reached.iter().filter(|name| self.passed_over.remove(**name)) {
                self.routed_kinds.insert(kind_of(name));
            }
        }
        if missed.is_empty() {
            return;
        }
        let layers: HashSet<_> = reached.iter().map(|name| layer_of(name)).collect();
        let kinds: HashSet<_> = reached.iter().map(|name| kind_of(name)).collect();
        for &name in missed {
            // A bias that is added and taken off again has no gradient, while the weight beside it has one.
            if layers.contains(layer_of(name)) {
                judge.learn(name, |facts| facts.cancels = Some(true));
                continue;
            }
            let kind = kind_of(name);
            if !kinds.contains(&kind) {
                continue;
            }
            let is_expert = roles::is_expert(name);
            judge.run_facts().has_missed_an_expert |= is_expert;
            judge.learn(name, |facts| facts.is_passed_over |= is_expert || self.routed_kinds.contains(&kind));
            // Before its first gradient it may only wait behind a zero tensor.
            if judge.facts(name).is_some_and(|facts| facts.batches > 0) {
                self.passed_over.insert(name.to_owned());
            }
        }
    }
}
