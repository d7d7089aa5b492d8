//! A monitor from its first gradients on: it shows the model's steps to the judge.

use std::collections::BTreeSet;

use burn::module::Module;
use gradzoo_ops::{AnyTensor, devices, params, stats};
use gradzoo_verdicts::measure::{Pass, Steps, Values};
use gradzoo_verdicts::observation::{Observation, Signal};
use gradzoo_verdicts::{CellReport, DeclarationError, Judge, LiveJudge};

use super::measured::{Measured, weights};
use super::resting::Resting;
use super::skips::Skips;
use crate::movement::float_of;
use crate::tensors::Leaves;
use crate::{Recipe, roles};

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
    pub(super) steps: Steps,
    resting: Resting,
    skips: Skips,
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
        let is_coarse = first.iter().any(|(_, weight)| float_of(weight.dtype()).is_half())
            || model.devices().iter().any(devices::uses_tf32);
        let resting = Resting::of(model, first, judge.scope());
        let live =
            LiveJudge::new(judge, ID, settings.patience).resuming(settings.steps, settings.highest_rate);
        let mut steps = Steps::new(live, settings.highest_rate);
        if is_coarse {
            steps.expect_coarse_arithmetic();
        }
        Ok(Self { steps, resting, skips: Skips::default() })
    }

    /// Takes the gradients of one backward pass.
    pub(super) fn see<M: Module>(
        &mut self,
        model: &M,
        gradient: &dyn Fn(&str, &AnyTensor) -> Option<AnyTensor>,
    ) {
        let begins_a_step = self.skips.count_pass();
        if !self.steps.live.is_looking() {
            return;
        }
        let weights = weights(model, |name| self.steps.expects(name));
        let mut passes = Vec::new();
        for (name, weight) in weights.iter().filter(|(_, weight)| weight.0.is_trainable()) {
            let gradient = gradient(name, &weight.0).map(|own| (Measured(own.clone()), stats::norm(&own)));
            passes.push(Pass { name, weight, gradient });
        }
        let broken =
            Vec::from_iter(passes.iter().filter(|own| own.has_overflowed()).map(|own| own.name.to_owned()));
        // After an overflow, the gradients so far are of a step that the loop may skip without a word.
        if begins_a_step || !broken.is_empty() {
            for (name, weight) in &weights {
                self.steps.begin(name, weight);
            }
        }
        if broken.is_empty() {
            self.steps.see(&passes);
        }
        self.skips.overflowed.extend(broken);
    }

    /// Takes the model after a step, unless the loop has skipped that step for an overflow.
    pub(super) fn update<M: Module>(&mut self, model: &M, learning_rate: f64) {
        let overflowed = self.skips.count_update();
        if !self.steps.live.is_looking() {
            return self.steps.live.observe(learning_rate, Vec::new());
        }
        let weights = weights(model, |_| true);
        let broken = weights.iter().filter(|(name, weight)| overflowed.contains(name) && !weight.is_finite());
        let broken: BTreeSet<_> = broken.map(|(name, _)| name.clone()).collect();
        let has_changed = |(name, weight): &(String, Measured)| self.steps.has_changed(name, weight);
        let is_skipped = !overflowed.is_empty() && broken.is_empty() && !weights.iter().any(has_changed);
        self.skips.count_skip(is_skipped);
        if self.skips.are_too_many() {
            self.show_overflow(learning_rate, overflowed);
        } else if !broken.is_empty() {
            self.show_overflow(learning_rate, broken);
        } else if !is_skipped {
            let mut params = Vec::new();
            for (name, weight) in &weights {
                params.extend(self.steps.end(name, weight, learning_rate).map(|own| (name.clone(), own)));
            }
            self.resting.compare_averaged(&weights, self.steps.live.judge());
            self.steps.live.observe(learning_rate, params);
        }
    }

    fn show_overflow(&mut self, learning_rate: f64, names: BTreeSet<String>) {
        let overflow = Observation { signal: Signal::NonFinite, ..Observation::default() };
        self.steps
            .live
            .observe(learning_rate, names.into_iter().map(|name| (name, overflow.clone())).collect());
    }

    /// Ends a step. It returns the first verdict, and later ones with something new.
    pub(super) fn advance<M: Module>(&mut self, model: &M) -> Option<CellReport> {
        let live = &mut self.steps.live;
        if live.is_look_over() && self.resting.is_due(live.steps()) {
            self.resting.compare(model, live.judge());
        }
        self.steps.advance()
    }

    pub(super) fn finish<M: Module>(mut self, model: &M) -> Option<CellReport> {
        if self.skips.are_too_many() && !self.skips.overflowed.is_empty() {
            let overflowed = std::mem::take(&mut self.skips.overflowed);
            self.show_overflow(0.0, overflowed);
        }
        for (name, weight) in weights(model, |name| self.steps.expects(name)) {
            self.steps.see_last(&name, &weight);
        }
        self.resting.compare(model, self.steps.live.judge());
        self.steps.live.finish(self.skips.steps_not_taken())
    }
}
