//! A monitor from its first gradients on: it measures what the judge asks for.

use std::collections::{BTreeSet, HashMap, HashSet};

use burn::module::Module;
use gradzoo_ops::{AnyTensor, params, stats};
use gradzoo_verdicts::facts::Reach;
use gradzoo_verdicts::names::layer_of;
use gradzoo_verdicts::observation::{Observation, Signal};
use gradzoo_verdicts::{CellReport, DeclarationError, Judge, LiveJudge, Role, Verdict};

use super::resting::Resting;
use super::sample::Rates;
use super::watch::Watch;
use super::{ID, Settings};
use crate::roles;
use crate::tensors::{self, Leaves};
use crate::tolerances::Tolerances;

/// A loss scale that has halved this often in a row is not what makes the gradients overflow.
const MOST_OVERFLOWS: usize = 40;
/// A global norm below this is itself noise: that of a loss near 1 is about 1e-8.
const LEAST_GLOBAL_NORM: f64 = 3e-7;

pub(super) struct Watching {
    pub(super) live: LiveJudge,
    /// Of the parameters that should train.
    watches: HashMap<String, Watch>,
    resting: Resting,
    /// The parameters whose gradient was not finite since the last update.
    overflowed: BTreeSet<String>,
    /// The backward passes in a row that overflowed.
    overflows: usize,
    /// The backward passes since the last update, and the most that any step has had.
    passes: (usize, usize),
}

impl Watching {
    pub(super) fn new<M: Module>(settings: &Settings, model: &M) -> Result<Self, DeclarationError> {
        // First, since the inventory commits the running statistics that the first forward pass has left pending.
        let first = params::values(model);
        let mut judge = Judge::new(settings.recipe.declaration.resolve(roles::inventory(model))?);
        Leaves::of(model).show(model, &mut judge);
        judge.leave_unchecked("the values of the gradients, and the steps between looks");
        if !settings.compares_ranks {
            judge.leave_unchecked("other ranks");
        }
        Ok(Self {
            watches: judge.scope().expected().map(|param| (param.name.clone(), Watch::default())).collect(),
            resting: Resting::of(model, first, judge.scope()),
            live: LiveJudge::new(judge, ID, settings.patience)
                .resuming(settings.steps, settings.highest_rate),
            overflowed: BTreeSet::new(),
            overflows: 0,
            passes: (0, 1),
        })
    }

    /// Takes the gradients of one backward pass.
    pub(super) fn see<M: Module>(
        &mut self,
        model: &M,
        gradient: &dyn Fn(&str, &AnyTensor) -> Option<AnyTensor>,
    ) {
        // A loop that skips a step need not say so.
        let begins_a_step = self.passes.0 == 0 || self.overflows > 0;
        self.passes.0 += 1;
        if !self.live.is_looking() {
            return;
        }
        let mut weights = params::values(model);
        weights.retain(|(name, _)| self.watches.contains_key(name));
        if begins_a_step {
            self.overflowed.clear();
            self.begin_step(&weights);
        }
        weights.retain(|(_, weight)| weight.is_trainable());
        let with_norm = |gradient: AnyTensor| (stats::norm(&gradient), gradient);
        let gradients: Vec<_> =
            weights.iter().map(|(name, own)| gradient(name, own).map(with_norm)).collect();
        let (mut squares, mut has_overflowed) = (0.0, false);
        for ((name, _), gradient) in weights.iter().zip(&gradients) {
            match gradient {
                Some((norm, _)) if norm.is_finite() => squares += norm * norm,
                Some(_) => {
                    self.overflowed.insert(name.clone());
                    has_overflowed = true;
                }
                None => {}
            }
        }
        self.overflows = if has_overflowed { self.overflows + 1 } else { 0 };
        for ((name, weight), gradient) in weights.iter().zip(gradients) {
            if self.live.watches(name) {
                self.see_one(name, weight, gradient, squares.sqrt());
            }
        }
    }

    fn begin_step(&mut self, weights: &[(String, AnyTensor)]) {
        for (name, weight) in weights {
            let Some(watch) = self.watches.get_mut(name).filter(|_| self.live.watches(name)) else {
                continue;
            };
            let is_kept = watch.begin_step(weight);
            self.live.judge().learn(name, |facts| facts.is_kept = facts.is_kept.max(is_kept));
        }
    }

    fn see_one(
        &mut self,
        name: &str,
        weight: &AnyTensor,
        gradient: Option<(f64, AnyTensor)>,
        global_norm: f64,
    ) {
        let (judge, norm) = (self.live.judge(), gradient.as_ref().map(|(norm, _)| *norm));
        let has_trained = judge.has_trained(name);
        if !has_trained {
            judge.learn(name, |facts| {
                facts.is_tracked = Some(true);
                // Only from its first hit on, since a zero tensor holds a gradient back for some steps.
                facts.hits += usize::from(norm.is_some_and(|norm| norm != 0.0));
                facts.batches += usize::from(facts.hits > 0 || norm.is_none());
            });
        }
        let Some(((norm, gradient), watch)) = gradient.zip(self.watches.get_mut(name)) else { return };
        let is_faint = norm < Tolerances::CPU.noise_share * global_norm || global_norm < LEAST_GLOBAL_NORM;
        if watch.see(weight, &gradient, norm, is_faint) == Signal::Real && !has_trained {
            show_slices(judge, name, &gradient);
        }
    }

    /// Takes the model after a step, unless the loop has skipped that step for an overflow.
    pub(super) fn update<M: Module>(&mut self, model: &M, learning_rate: f64) {
        self.passes = (0, self.passes.1.max(self.passes.0));
        let mut params = Vec::new();
        if self.live.is_looking() {
            let (weights, overflowed) = (params::values(model), std::mem::take(&mut self.overflowed));
            if self.is_skipped(&weights, &overflowed) {
                return;
            }
            params = self.end_step(weights, &overflowed, learning_rate.abs());
        }
        self.live.observe(learning_rate, params);
    }

    fn is_skipped(&self, weights: &[(String, AnyTensor)], overflowed: &BTreeSet<String>) -> bool {
        let has_stepped = |(name, weight): &(String, AnyTensor)| {
            let has_broken = overflowed.contains(name) && !stats::norm(weight).is_finite();
            let watch = self.watches.get(name).filter(|_| self.live.watches(name));
            has_broken || watch.is_some_and(|watch| watch.has_changed(weight))
        };
        !overflowed.is_empty() && self.overflows < MOST_OVERFLOWS && !weights.iter().any(has_stepped)
    }

    fn end_step(
        &mut self,
        weights: Vec<(String, AnyTensor)>,
        overflowed: &BTreeSet<String>,
        rate: f64,
    ) -> Vec<(String, Observation)> {
        self.show_neighbours();
        let (rates, mut params) =
            (Rates { now: rate, highest: self.live.highest_rate().max(rate) }, Vec::new());
        for (name, weight) in &weights {
            let observation = match self.watches.get_mut(name) {
                Some(watch) if self.live.watches(name) => watch.end_step(weight, rates),
                _ if overflowed.contains(name) => {
                    Some(Observation { signal: Signal::NonFinite, ..Observation::default() })
                }
                _ => None,
            };
            params.extend(observation.map(|observation| (name.clone(), observation)));
        }
        self.resting.compare_averaged(&weights, self.live.judge());
        params
    }

    /// For each parameter that this step has not reached, tells the judge what became of those like it.
    fn show_neighbours(&mut self) {
        let is_missed =
            |(name, watch): &(&String, &Watch)| self.live.watches(name) && watch.signal() < Signal::Real;
        let missed: Vec<_> = self.watches.iter().filter(is_missed).map(|(name, _)| name).collect();
        if missed.is_empty() {
            return;
        }
        let reached = || self.watches.iter().filter(|(_, watch)| watch.is_reached).map(|(name, _)| name);
        let layers: HashSet<_> = reached().map(|name| layer_of(name)).collect();
        let kinds: HashSet<_> = reached().map(|name| without_numbers(name)).collect();
        let judge = self.live.judge();
        let is_routed = judge.is_routed();
        for name in missed {
            let has_reached_peer = kinds.contains(&without_numbers(name));
            let is_missed_expert =
                has_reached_peer && name.contains("expert") && !layers.contains(layer_of(name));
            judge.run_facts().has_missed_an_expert |= is_missed_expert;
            judge.learn(name, |facts| {
                // A bias that is added and taken off again has no gradient, while the weight beside it has one.
                if layers.contains(layer_of(name)) {
                    facts.cancels = Some(true);
                }
                facts.is_passed_over = is_missed_expert || (is_routed && has_reached_peer);
            });
        }
    }

    /// Ends a step. It returns the first verdict, and later ones with something new.
    pub(super) fn advance<M: Module>(&mut self, model: &M) -> Option<CellReport> {
        if self.live.is_look_over() && self.resting.is_due(self.live.steps()) {
            self.resting.compare(model, self.live.judge());
        }
        let was_looking = self.live.is_looking();
        let report = self.live.advance();
        if self.live.is_looking() && !was_looking {
            for (name, watch) in &mut self.watches {
                watch.begin_look(self.live.judge().has_trained(name));
            }
        }
        report
    }

    pub(super) fn finish<M: Module>(mut self, model: &M) -> Option<CellReport> {
        if self.overflows >= MOST_OVERFLOWS && !self.overflowed.is_empty() {
            self.update(model, 0.0);
        }
        let mut weights = params::values(model);
        weights.retain(|(name, _)| self.watches.contains_key(name));
        self.begin_step(&weights);
        let judge = self.live.judge();
        for (name, weight) in &weights {
            let is_staged = judge.scope().get(name).is_some_and(|param| param.is_exempt(Verdict::Staged));
            judge.learn(name, |facts| {
                facts.ends_broken = !stats::norm(weight).is_finite();
                facts.has_moved_unseen = is_staged && self.watches[name].has_moved_unseen(weight);
            });
        }
        self.resting.compare(model, judge);
        self.live.finish(self.passes.0 / self.passes.1)
    }
}

fn show_slices(judge: &mut Judge, name: &str, gradient: &AnyTensor) {
    // It cannot draw other weights, with which a faint slice might turn out to be sound.
    tensors::show_reach(judge, name, gradient, 0.0);
    let (role, reach) =
        (judge.scope().get(name).map(|param| param.role), judge.facts(name).map(|facts| &facts.reach));
    if let (Some(Role::Stack { axis }), Some(Some(Reach::Part(axes)))) = (role, reach)
        && axes[axis].contains(&false)
    {
        judge.run_facts().has_missed_an_expert = true;
    }
}

/// What the same parameter of all experts, or of all layers, has in common.
fn without_numbers(name: &str) -> String {
    name.replace(|letter: char| letter.is_ascii_digit(), "")
}
