//! The one place where adapters, a trainable set and checkpointing are put on a model.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::module::Module;
use gradzoo_checkpointing::{Checkpoint, Recompute};
use gradzoo_lora::Lora;
use gradzoo_ops::{Pattern, Rng, params};

use crate::TrainError;

/// What to do to a model before it trains. [`apply`](Self::apply) fixes the order, whatever that of the calls.
#[derive(Clone, Default)]
pub struct Techniques {
    adapters: Vec<Lora>,
    train: Vec<String>,
    freeze: Vec<String>,
    checkpoint: Option<(Vec<String>, Arc<dyn Checkpoint>)>,
}

impl Techniques {
    /// Leaves the model as it is.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the adapters of one component.
    pub fn adapters(mut self, lora: Lora) -> Self {
        self.adapters.push(lora);
        self
    }

    /// Trains what these [patterns](Pattern) select, beside any adapters, and nothing else.
    ///
    /// A batch norm that was frozen and is selected updates its running statistics again. One that is not selected stops.
    pub fn train(mut self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.train.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// Freezes what these patterns select, even if it is an adapter or [`train`](Self::train) selects it.
    ///
    /// A batch norm stops updating its running statistics if they are selected, or the last of its trainable weights.
    pub fn freeze(mut self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.freeze.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// Recomputes the marked blocks that these patterns select. `*` selects all.
    pub fn checkpoint(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.checkpoint_with(patterns, Arc::new(Recompute))
    }

    /// Like [`checkpoint`](Self::checkpoint), with another checkpoint in the place of ours.
    pub fn checkpoint_with(
        mut self,
        patterns: impl IntoIterator<Item = impl Into<String>>,
        checkpoint: Arc<dyn Checkpoint>,
    ) -> Self {
        self.checkpoint = Some((patterns.into_iter().map(Into::into).collect(), checkpoint));
        self
    }

    /// Applies the techniques. A pattern that selects nothing is an error. The order is:
    ///
    /// 1. Adapters, which freeze everything else.
    /// 2. The trainable set, so that it can add to the adapters or freeze some.
    /// 3. Block checkpointing.
    ///
    /// The replicas come last, when a [`Trainer`](crate::Trainer) is made, so every rank reduces the adapters
    /// too. Burn's own checkpointing is a setting of the device that the trainer gets.
    pub fn apply<M: Module>(&self, mut model: M, rng: &Rng) -> Result<M, TrainError> {
        let held_norms = if self.train.is_empty() { HashSet::new() } else { held_norms(&model) };
        for lora in &self.adapters {
            model = lora.attach(model, rng)?.0;
        }
        if !(self.train.is_empty() && self.freeze.is_empty()) {
            model = self.choose_trainable(model, &held_norms)?;
        }
        if let Some((patterns, checkpoint)) = &self.checkpoint {
            model = gradzoo_checkpointing::enable_with(model, patterns, checkpoint.clone())?;
        }
        Ok(model)
    }

    fn choose_trainable<M: Module>(&self, model: M, held_norms: &HashSet<String>) -> Result<M, TrainError> {
        let values = params::values(&model);
        let select = |patterns: &[String]| {
            let mut selected = HashSet::new();
            for text in patterns {
                let pattern = Pattern::new(text)?;
                let names: Vec<_> =
                    values.iter().map(|(name, _)| name).filter(|name| pattern.matches(name)).collect();
                if names.is_empty() {
                    return Err(TrainError::NoMatch(text.clone()));
                }
                selected.extend(names.into_iter().cloned());
            }
            Ok(selected)
        };
        let mut trainable = select(&self.train)?;
        if self.train.is_empty() {
            trainable.extend(
                values.iter().filter(|(_, value)| value.is_trainable()).map(|(name, _)| name.clone()),
            );
        }
        trainable.extend(gradzoo_lora::adapter_names(&model));
        let frozen = select(&self.freeze)?;
        let trains = |name: &str| trainable.contains(name) && !frozen.contains(name);

        let mut updates = HashMap::new();
        for norm in params::statistics_flags(&model) {
            let statistics_frozen = norm.statistics.iter().any(|name| frozen.contains(name));
            let weights_frozen = norm.weights.iter().any(|name| frozen.contains(name))
                && !norm.weights.iter().any(|name| trains(name));
            if statistics_frozen || weights_frozen {
                updates.insert(norm.name, false);
            } else if !self.train.is_empty() {
                let is_selected = norm.weights.iter().chain(&norm.statistics).any(|name| trains(name));
                let is_held = held_norms.contains(&norm.name);
                updates.insert(norm.name, is_selected && !is_held);
            }
        }
        Ok(params::set_flags(params::set_trainable(model, trains), |name| updates.get(name).copied()))
    }
}

/// The flags of the norms whose weights train while the user holds their running statistics still.
fn held_norms<M: Module>(model: &M) -> HashSet<String> {
    let values: HashMap<_, _> = params::values(model).into_iter().collect();
    params::statistics_flags(model)
        .into_iter()
        .filter(|norm| !norm.enabled && norm.weights.iter().any(|name| values[name].is_trainable()))
        .map(|norm| norm.name)
        .collect()
}

impl std::fmt::Debug for Techniques {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Techniques")
            .field("adapters", &self.adapters)
            .field("train", &self.train)
            .field("freeze", &self.freeze)
            .field("checkpoint", &self.checkpoint.as_ref().map(|(patterns, _)| patterns))
            .finish()
    }
}
