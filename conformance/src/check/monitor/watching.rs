//! A monitor between its first gradients and its report.

use std::collections::HashMap;

use burn::module::Module;
use gradzoo_ops::{AnyTensor, params, stats};

use super::ID;
use super::watch::Watch;
use crate::check::declaration::Declaration;
use crate::check::ledger::Ledger;
use crate::{CellReport, Verdict};

/// How many values of a frozen tensor are hashed. No optimizer touches one, and hashing all would take seconds.
const FROZEN_SAMPLE: usize = 1024;

pub(super) struct Watching {
    declaration: Declaration,
    ledger: Ledger,
    watches: HashMap<String, Watch>,
    /// Hashes of what is not declared to train.
    frozen: HashMap<String, u128>,
    steps: usize,
    /// Those with a learning rate above zero.
    real_steps: usize,
    learning_rate: f64,
    /// Whether the last rate was above the one before.
    is_warming: bool,
}

impl Watching {
    pub(super) fn new<M: Module>(declaration: Declaration, model: &M) -> Self {
        let mut ledger = Ledger::new(&declaration);
        declaration.check_leaves(model, &mut ledger);
        let open = declaration.expected().filter(|param| !ledger.has_failed(&param.name));
        let watches = open.map(|param| (param.name.clone(), Watch::default())).collect();
        let frozen = frozen_hashes(model, &declaration, &ledger);
        Self {
            declaration,
            ledger,
            watches,
            frozen,
            steps: 0,
            real_steps: 0,
            learning_rate: f64::INFINITY,
            is_warming: false,
        }
    }

    pub(super) fn see<M: Module>(
        &mut self,
        model: &M,
        gradient: impl Fn(&str, &AnyTensor) -> Option<AnyTensor>,
    ) {
        let mut seen = Vec::new();
        for (name, value) in
            params::values(model).into_iter().filter(|(name, _)| self.watches.contains_key(name))
        {
            seen.extend(
                gradient(&name, &value).map(|gradient| (stats::norm(&gradient), gradient, name, value)),
            );
        }
        let global_norm =
            seen.iter().map(|(norm, ..)| norm * norm).filter(|square| square.is_finite()).sum::<f64>().sqrt();
        for (norm, gradient, name, value) in seen {
            self.watches.entry(name).and_modify(|watch| watch.see(&value, &gradient, norm, global_norm));
        }
    }

    pub(super) fn update<M: Module>(&mut self, model: &M, learning_rate: f64) {
        self.steps += 1;
        self.real_steps += usize::from(learning_rate > 0.0);
        (self.is_warming, self.learning_rate) = (learning_rate > self.learning_rate, learning_rate);
        for (name, value) in params::values(model) {
            if let Some(watch) = self.watches.get_mut(&name) {
                watch.update(&name, &value, self.steps, &mut self.ledger);
            }
        }
    }

    pub(super) fn is_over(&self, patience: usize) -> bool {
        let is_open = |name: &str| {
            self.ledger.verdict(name).is_none() && !self.declaration.is_exempt(name, Verdict::Inert)
        };
        let mut open = self.watches.iter().filter(|(name, _)| is_open(name)).peekable();
        let is_broken = self.watches.keys().any(|name| self.ledger.verdict(name) == Some(Verdict::NonFinite));
        if is_broken || open.peek().is_none() {
            return true;
        }
        let has_failure = !self.ledger.is_clean()
            || open.any(|(name, watch)| watch.lacks_gradient() && !self.is_conditional(name));
        self.has_waited(patience) && (has_failure || !self.is_warming)
    }

    /// A rate that is still zero after all these steps is no warm-up.
    fn has_waited(&self, patience: usize) -> bool {
        self.real_steps >= patience || (self.real_steps == 0 && self.steps >= patience)
    }

    fn is_conditional(&self, name: &str) -> bool {
        self.declaration.is_exempt(name, Verdict::Conditional)
    }

    pub(super) fn conclude<M: Module>(mut self, model: &M, patience: usize) -> CellReport {
        let (has_waited, mut unjudged, mut suspects) = (self.has_waited(patience), Vec::new(), Vec::new());
        for name in self.declaration.expected().map(|param| param.name.as_str()) {
            let Some(watch) = self.watches.get(name).filter(|_| self.ledger.verdict(name).is_none()) else {
                continue;
            };
            let may_wait = if watch.lacks_gradient() { self.is_conditional(name) } else { self.is_warming };
            if self.declaration.is_exempt(name, Verdict::Inert) {
                self.ledger.pass(name, Verdict::Inert, None);
            } else if has_waited && watch.has_only_noise() {
                self.ledger.pass(name, Verdict::Inert, None);
                suspects.push(name);
            } else if may_wait || !has_waited {
                unjudged.push(name);
            } else {
                let (verdict, detail) = watch.failure(self.learning_rate);
                self.ledger.fail(name, verdict, format!("in {} steps {detail}", self.steps));
            }
        }
        for (name, hash) in frozen_hashes(model, &self.declaration, &self.ledger) {
            if self.frozen.get(&name) != Some(&hash) {
                self.ledger.fail(&name, Verdict::FrozenMoved, "not expected to train, but changed");
            }
        }
        self.ledger.leave_unchecked("the values of the gradients, other ranks, and later steps");
        for (names, what) in
            [(suspects, "with tiny gradients, suspected of being inert"), (unjudged, "that may move later")]
        {
            if let Some(first) = names.first() {
                self.ledger.leave_unchecked(format!("the tensors {what}: {}, first `{first}`", names.len()));
            }
        }
        self.ledger.into_partial_report(ID, &self.declaration)
    }
}

fn frozen_hashes<M: Module>(model: &M, declaration: &Declaration, ledger: &Ledger) -> HashMap<String, u128> {
    let hash = |value: AnyTensor| {
        let flat = value.without_autodiff().flatten();
        let length = if value.is_trainable() { flat.dims()[0] } else { flat.dims()[0].min(FROZEN_SAMPLE) };
        stats::fingerprint(&flat.narrow(0, 0, length).into())
    };
    let frozen_part = |(name, value): (String, AnyTensor)| match ledger.verdict(&name) {
        Some(Verdict::Frozen) => Some((name, hash(value))),
        _ => declaration.frozen_rows(&name, &value).map(|rows| (name, rows)),
    };
    params::values(model).into_iter().filter_map(frozen_part).collect()
}
