//! Proof that blocks were recomputed. Equal gradients prove nothing: a checkpoint that does nothing has them too.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use burn::module::Module;
use gradzoo_checkpointing::{checkpointed_paths, observe};
use gradzoo_ops::AnyTensor;
use serde::{Deserialize, Serialize};

use super::ledger::Ledger;
use crate::Verdict;

/// Counts how often each checkpointed block runs, as the block itself reports and not as the checkpoint does.
pub(super) struct Counter(Arc<Mutex<BTreeMap<String, Runs>>>);

#[derive(Serialize, Deserialize)]
pub(super) struct Counts(BTreeMap<String, Runs>);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Runs {
    with_graph: usize,
    without_graph: usize,
}

impl Counter {
    pub(super) fn watch<M: Module>(model: M) -> (M, Self) {
        let blocks = checkpointed_paths(&model).into_iter().map(|path| (path, Runs::default())).collect();
        let counts = Arc::new(Mutex::new(blocks));
        let counter = Self(counts.clone());
        let model = observe(model, move |path, outputs| {
            if let Some(runs) = counts.lock().unwrap_or_else(PoisonError::into_inner).get_mut(path) {
                let tracked = outputs.iter().any(AnyTensor::is_tracked);
                *(if tracked { &mut runs.with_graph } else { &mut runs.without_graph }) += 1;
            }
        });
        (model, counter)
    }

    pub(super) fn unwatch<M: Module>(model: M) -> M {
        observe(model, |_, _| {})
    }

    pub(super) fn counts(&self) -> Counts {
        Counts(self.0.lock().unwrap_or_else(PoisonError::into_inner).clone())
    }
}

impl Counts {
    /// Every run with a graph must be the replay of one without. It returns whether any block had a graph.
    pub(super) fn judge(&self, ledger: &mut Ledger) -> bool {
        let counts = &self.0;
        let kept: Vec<_> = counts.iter().filter(|(_, runs)| runs.with_graph > runs.without_graph).collect();
        if let Some((first, _)) = kept.first() {
            let detail = format!("{} of {} blocks ran only once, first `{first}`", kept.len(), counts.len());
            ledger.fail_cell(Verdict::NoRecomputation, detail);
        }
        counts.values().any(|runs| runs.with_graph > 0)
    }
}
