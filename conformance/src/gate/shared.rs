//! The checks that are about the model and not about a cell's techniques, kept for the cells that have the same model.
//!
//! Those cells are each compared with a reference that has no checkpointing and no ranks, so it is enough to show
//! once that this reference is right.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use gradzoo_verdicts::Judge;

use super::Stop;
use super::known::KnownPasses;
use crate::{Cell, Checkpointing};

/// What a check has found, as something to show to any cell's judge.
pub(super) type Evidence = Arc<dyn Fn(&mut Judge) + Send + Sync>;

/// What is known about one model.
#[derive(Clone, Default)]
pub(super) struct Results {
    /// By the name of the check.
    evidence: HashMap<String, Evidence>,
    /// The norm of each gradient's rounding noise.
    pub(super) noise: HashMap<String, f64>,
    pub(super) passes: KnownPasses,
}

impl Results {
    /// Shows `judge` what `check` finds, or found in an earlier cell.
    pub(super) fn show(
        &mut self,
        name: &str,
        judge: &mut Judge,
        check: impl FnOnce(&Judge) -> Result<Evidence, Stop>,
    ) -> Result<(), Stop> {
        if !self.evidence.contains_key(name) {
            self.evidence.insert(name.to_owned(), check(judge)?);
        }
        self.evidence[name](judge);
        Ok(())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.evidence.contains_key(name)
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.evidence.remove(name);
    }
}

/// Evidence that only says what was not checked.
pub(super) fn unchecked(what: &'static str) -> Evidence {
    Arc::new(move |judge| judge.leave_unchecked(what))
}

/// By default it keeps nothing.
#[derive(Clone, Default)]
pub(super) struct Shared(Option<Arc<Mutex<HashMap<Model, Results>>>>);

/// The id of its plainest cell, and whether dropout and the like are switched on.
type Model = (String, bool);

impl Shared {
    pub(super) fn keeping() -> Self {
        Self(Some(Arc::default()))
    }

    pub(super) fn is_keeping(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn results_for(&self, cell: &Cell, has_random_layers: bool) -> Results {
        let Some(kept) = &self.0 else {
            return Results::default();
        };
        let kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
        kept.get(&model_of(cell, has_random_layers)).cloned().unwrap_or_default()
    }

    pub(super) fn keep(&self, cell: &Cell, has_random_layers: bool, mut results: Results) {
        if let Some(kept) = &self.0 {
            let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
            let kept = kept.entry(model_of(cell, has_random_layers)).or_default();
            kept.evidence.extend(results.evidence);
            kept.noise.extend(results.noise);
            // It comes last of the cells that have the same passes.
            if cell.checkpointing == Checkpointing::Block {
                kept.passes.retain(|ranks| ranks != cell.ranks);
            } else {
                // A cell that ran meanwhile may have dropped the others.
                results.passes.retain(|ranks| ranks == cell.ranks);
                kept.passes.extend(results.passes);
            }
        }
    }
}

fn model_of(cell: &Cell, has_random_layers: bool) -> Model {
    (Cell { checkpointing: Checkpointing::Off, ranks: 1, ..cell.clone() }.to_string(), has_random_layers)
}
