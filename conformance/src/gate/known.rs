//! The reference's passes, kept for the cells that differ only in their checkpointing.
//!
//! A step gets a kept pass only if it repeats, bit for bit, a step that agreed with that pass: the same weights and
//! data, the same loss and the same gradients. So whatever is found in a step's gradients is found by a new pass.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use gradzoo_ops::{devices, params, stats};
use gradzoo_verdicts::Role;

use super::context::{Context, Plan};
use super::pass::Pass;
use super::ranks::RankView;
use crate::Subject;

/// How many elements of gradients are kept for one model: 64 MB of them.
const MOST_ELEMENTS: usize = 1 << 24;

/// What a step starts from, and what it ends in.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct StepKey {
    /// The fingerprint of each tensor, and whether it trains.
    weights: Vec<(u128, bool)>,
    has_random_layers: bool,
    seed: u64,
    number: u64,
    plan: Plan,
    /// The bits of each rank's loss and loss scale.
    losses: Vec<[u64; 2]>,
    /// Of the first rank's averaged gradients. With the loss, they vouch for what a model holds beside its parameters.
    gradients: BTreeMap<String, u128>,
}

impl StepKey {
    /// Nothing if the step's pass cannot be shared. The ranks have taken that step from `model`, and saw these `views`.
    pub(super) fn of<S: Subject>(
        context: &Context<'_, S>,
        model: &S::Model,
        (number, plan): (u64, &Plan),
        views: &[RankView],
    ) -> Option<Self> {
        // A GPU never repeats its bits. A pass changes running statistics, so it is not the same to leave it out.
        let repeats = devices::is_cpu(context.checker.device())
            && context.scope.params().iter().all(|param| param.role != Role::Buffer);
        if !repeats || !context.checker.shared.is_keeping() || context.is_large() {
            return None;
        }
        let values = params::values(model).into_iter();
        Some(Self {
            weights: values.map(|(_, value)| (stats::fingerprint(&value), value.is_trainable())).collect(),
            has_random_layers: context.has_random_layers,
            seed: context.seed,
            number,
            plan: plan.clone(),
            losses: views.iter().map(|view| [view.loss, view.loss_scale].map(f64::to_bits)).collect(),
            gradients: views[0].averaged_fingerprints.clone().into_iter().collect(),
        })
    }
}

/// Those of one model.
#[derive(Clone, Default)]
pub(super) struct KnownPasses {
    passes: HashMap<StepKey, Arc<Pass>>,
    elements: usize,
}

impl KnownPasses {
    pub(super) fn get(&self, key: &StepKey) -> Option<Arc<Pass>> {
        self.passes.get(key).cloned()
    }

    /// It keeps nothing once it is full.
    pub(super) fn keep(&mut self, key: StepKey, pass: Arc<Pass>) {
        let sizes = pass.gradients.values().map(|own| own.value.shape().iter().product::<usize>());
        let elements = self.elements + sizes.sum::<usize>();
        if elements <= MOST_ELEMENTS && self.passes.insert(key, pass).is_none() {
            self.elements = elements;
        }
    }

    pub(super) fn extend(&mut self, others: Self) {
        others.passes.into_iter().for_each(|(key, pass)| self.keep(key, pass));
    }
}
