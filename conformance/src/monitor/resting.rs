//! Whether what should not train has changed. A monitor keeps a hash of each such tensor, and no copy.

use burn::module::Module;
use gradzoo_ops::{AnyTensor, stats};
use gradzoo_verdicts::{Judge, Role, Scope, Verdict};

use super::measured::Measured;
use crate::tensors::{self, Fingerprints};

/// Hashing a whole frozen model is the monitor's largest cost, and a change does not go away. So it is done each time
/// the run has grown this many times as long.
const GROWTH: usize = 4;
const LONGEST_PAUSE: usize = 1000;

pub(super) struct Resting {
    first: Fingerprints,
    next_step: usize,
}

impl Resting {
    /// `values` are those of the model from before its pending running statistics were committed.
    pub(super) fn of<M: Module>(model: &M, values: Vec<(String, AnyTensor)>, scope: &Scope) -> Self {
        let mut first = tensors::resting(model, scope);
        for (name, value) in values {
            if scope.get(&name).is_some_and(|param| param.role == Role::Buffer) {
                first.insert(name, stats::fingerprint(&value));
            }
        }
        Self { first, next_step: 0 }
    }

    /// Whether a look that ends after these `steps` should compare.
    pub(super) fn is_due(&mut self, steps: usize) -> bool {
        let is_due = steps >= self.next_step;
        if is_due {
            self.next_step = (GROWTH * steps).min(steps + LONGEST_PAUSE);
        }
        is_due
    }

    pub(super) fn compare<M: Module>(&self, model: &M, judge: &mut Judge) {
        if self.first.is_empty() {
            return;
        }
        // This commits the running statistics of the last forward pass.
        if judge.scope().params().iter().any(|param| param.role == Role::Buffer) {
            drop(model.valid());
        }
        for (name, hash) in tensors::resting(model, judge.scope()) {
            self.show(&name, hash, judge);
        }
    }

    /// Only for what is declared to change without a gradient, until it has.
    pub(super) fn compare_averaged(&self, values: &[(String, Measured)], judge: &mut Judge) {
        for (name, value) in values {
            let is_averaged = judge.scope().get(name).is_some_and(|param| param.is_exempt(Verdict::Averaged));
            if is_averaged && judge.facts(name).is_some_and(|facts| facts.has_changed != Some(true)) {
                self.show(name, stats::fingerprint(&value.0), judge);
            }
        }
    }

    fn show(&self, name: &str, hash: u128, judge: &mut Judge) {
        let has_changed = self.first.get(name) != Some(&hash);
        judge.learn(name, |facts| facts.has_changed = facts.has_changed.max(Some(has_changed)));
    }
}
