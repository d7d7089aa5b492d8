//! A monitor from its first gradients on: it measures what the judge asks for.

use std::collections::{BTreeSet, HashMap};

use burn::module::Module;
use gradzoo_ops::{AnyTensor, params, stats};
use gradzoo_verdicts::facts::Reach;
use gradzoo_verdicts::observation::{Observation, Signal};
use gradzoo_verdicts::{CellReport, DeclarationError, Factor, Judge, LiveJudge, Role, Verdict};

use super::peers::Peers;
use super::resting::Resting;
use super::sample::Rates;
use super::skips::Skips;
use super::watch::Watch;
use crate::tensors::{self, Leaves};
use crate::tolerances::Tolerances;
use crate::{Recipe, roles};

/// A global norm below this is itself noise: that of a loss near 1 is about 1e-8.
const LEAST_GLOBAL_NORM: f64 = 3e-7;

/// That of the one cell in a monitor's report.
pub(super) const ID: &str = "monitor";

pub(super) struct Settings {
    pub(super) recipe: Recipe,
    pub(super) patience: usize,
    pub(super) compares_ranks: bool,
    /// Of a run that is resumed, so far.
    pub(super) steps: usize,
    pub(super) highest_rate: f64,
}

pub(super) struct Watching {
    pub(super) live: LiveJudge,
    /// Of the parameters that should train.
    watches: HashMap<String, Watch>,
    resting: Resting,
    peers: Peers,
    skips: Skips,
    /// The highest learning rate before the run was resumed.
    earlier_rate: f64,
}

/// One trainable parameter in one backward pass.
struct Seen<'a> {
    name: &'a str,
    weight: &'a AnyTensor,
    gradient: Option<AnyTensor>,
    norm: Option<f64>,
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
        // A resumed run has not shown that an adapter's down matrix waits behind an up matrix that began at zero.
        let mut watches = HashMap::new();
        for param in judge.scope().expected() {
            let has_waited = param.factor == Some(Factor::Down) && settings.steps > 0;
            watches.insert(
                param.name.clone(),
                if has_waited { Watch::behind_a_zero() } else { Watch::default() },
            );
        }
        Ok(Self {
            watches,
            resting: Resting::of(model, first, judge.scope()),
            live: LiveJudge::new(judge, ID, settings.patience)
                .resuming(settings.steps, settings.highest_rate),
            peers: Peers::default(),
            skips: Skips::default(),
            earlier_rate: settings.highest_rate,
        })
    }

    /// Takes the gradients of one backward pass.
    pub(super) fn see<M: Module>(
        &mut self,
        model: &M,
        gradient: &dyn Fn(&str, &AnyTensor) -> Option<AnyTensor>,
    ) {
        let begins_a_step = self.skips.count_pass();
        if !self.live.is_looking() {
            return;
        }
        let mut weights = params::values(model);
        weights.retain(|(name, _)| self.watches.contains_key(name));
        let mut seen = Vec::new();
        for (name, weight) in weights.iter().filter(|(_, weight)| weight.is_trainable()) {
            let gradient = gradient(name, weight);
            seen.push(Seen { name, weight, norm: gradient.as_ref().map(stats::norm), gradient });
        }
        let broken = seen.iter().filter(|own| own.norm.is_some_and(|norm| !norm.is_finite()));
        let broken: Vec<_> = broken.map(|own| own.name.to_owned()).collect();
        // After an overflow, the gradients so far are of a step that the loop may skip without a word.
        if begins_a_step || !broken.is_empty() {
            self.begin_step(&weights);
        }
        if broken.is_empty() {
            self.see_all(&seen);
        }
        self.skips.overflowed.extend(broken);
    }

    fn see_all(&mut self, seen: &[Seen<'_>]) {
        let global_norm = seen.iter().filter_map(|own| own.norm).map(|norm| norm * norm).sum::<f64>().sqrt();
        let (mut reached, mut missed) = (Vec::new(), Vec::new());
        for own in seen {
            let norm = own.norm.unwrap_or(0.0);
            let is_faint =
                norm < Tolerances::CPU.noise_share * global_norm || global_norm < LEAST_GLOBAL_NORM;
            if !is_faint {
                reached.push(own.name);
            }
            if self.live.watches(own.name) {
                self.see_one(own, is_faint);
                if norm == 0.0 {
                    missed.push(own.name);
                }
            }
        }
        self.peers.show(&reached, &missed, self.live.judge());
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

    fn see_one(&mut self, seen: &Seen<'_>, is_faint: bool) {
        let (judge, &Seen { name, weight, norm, .. }) = (self.live.judge(), seen);
        let has_trained = judge.has_trained(name);
        if !has_trained {
            judge.learn(name, |facts| {
                facts.is_tracked = Some(true);
                // Only from its first hit on, since a zero tensor holds a gradient back for some steps.
                facts.hits += usize::from(norm.is_some_and(|norm| norm != 0.0));
                facts.batches += usize::from(facts.hits > 0 || norm.is_none());
            });
        }
        let (Some(norm), Some(gradient), Some(watch)) = (norm, &seen.gradient, self.watches.get_mut(name))
        else {
            return;
        };
        if watch.see(weight, gradient, norm, is_faint) == Signal::Real && !has_trained {
            show_slices(judge, name, gradient);
        }
    }

    /// Takes the model after a step, unless the loop has skipped that step for an overflow.
    pub(super) fn update<M: Module>(&mut self, model: &M, learning_rate: f64) {
        let overflowed = self.skips.count_update();
        if !self.live.is_looking() {
            return self.live.observe(learning_rate, Vec::new());
        }
        let weights = params::values(model);
        let broken = |(name, weight): &&(String, AnyTensor)| {
            overflowed.contains(name) && !stats::norm(weight).is_finite()
        };
        let broken: BTreeSet<_> = weights.iter().filter(broken).map(|(name, _)| name.clone()).collect();
        let has_changed = |(name, weight): &(String, AnyTensor)| {
            self.live.watches(name) && self.watches[name].has_changed(weight)
        };
        let is_skipped = !overflowed.is_empty() && broken.is_empty() && !weights.iter().any(has_changed);
        self.skips.count_skip(is_skipped);
        if self.skips.are_too_many() {
            self.show_overflow(learning_rate, overflowed);
        } else if !broken.is_empty() {
            self.show_overflow(learning_rate, broken);
        } else if !is_skipped {
            let params = self.end_step(&weights, learning_rate.abs());
            self.live.observe(learning_rate, params);
        }
    }

    fn show_overflow(&mut self, learning_rate: f64, names: BTreeSet<String>) {
        let overflow = Observation { signal: Signal::NonFinite, ..Observation::default() };
        self.live.observe(learning_rate, names.into_iter().map(|name| (name, overflow.clone())).collect());
    }

    fn end_step(&mut self, weights: &[(String, AnyTensor)], rate: f64) -> Vec<(String, Observation)> {
        let (rates, mut params) = (Rates { now: rate, before_resuming: self.earlier_rate }, Vec::new());
        for (name, weight) in weights.iter().filter(|(name, _)| self.live.watches(name)) {
            if let Some(observation) =
                self.watches.get_mut(name).and_then(|watch| watch.end_step(weight, rates))
            {
                params.push((name.clone(), observation));
            }
        }
        self.resting.compare_averaged(weights, self.live.judge());
        params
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
        if self.skips.are_too_many() && !self.skips.overflowed.is_empty() {
            let overflowed = std::mem::take(&mut self.skips.overflowed);
            self.show_overflow(0.0, overflowed);
        }
        let mut weights = params::values(model);
        weights.retain(|(name, _)| self.watches.contains_key(name));
        self.begin_step(&weights);
        let judge = self.live.judge();
        for (name, weight) in &weights {
            let is_staged = judge.scope().get(name).is_some_and(|param| param.is_exempt(Verdict::Staged));
            judge.learn(name, |facts| {
                facts.ends_broken = !stats::norm(weight).is_finite();
                facts.ends_as_it_began = self.watches[name].is_as_at_first(weight);
                facts.has_moved_unseen = is_staged && self.watches[name].has_moved_unseen(weight);
            });
        }
        self.resting.compare(model, judge);
        self.live.finish(self.skips.steps_not_taken())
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
