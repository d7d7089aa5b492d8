//! A monitor between its first gradients and its report.

use std::collections::{BTreeSet, HashMap, HashSet};

use burn::module::Module;
use gradzoo_ops::{AnyTensor, params, stats};
use gradzoo_verdicts::facts::Reach;
use gradzoo_verdicts::names::layer_of;
use gradzoo_verdicts::observation::{Observation, Signal, Stage, StepObservation};
use gradzoo_verdicts::{CellReport, DeclarationError, Declared, Judge, Need, Role, Verdict};

use super::ID;
use super::watch::Watch;
use crate::tensors::{self, Fingerprints, Leaves};
use crate::tolerances::Tolerances;
use crate::{Recipe, roles};

/// A loss scale that has halved this often in a row is not what makes the gradients overflow.
const MOST_OVERFLOWS: usize = 40;
/// A global norm below this is itself noise: that of a loss near 1 is about 1e-8.
const LEAST_GLOBAL_NORM: f64 = 3e-7;
/// How many times longer it waits in a model whose batches differ in what they reach.
const ROUTED: usize = 8;

pub(super) struct Watching {
    judge: Judge,
    /// Of the parameters that should train and are not settled yet.
    watches: HashMap<String, Watch>,
    /// At the start, of all that is not expected to train.
    resting: Fingerprints,
    /// The parameters whose gradient was not finite since the last update.
    overflowed: BTreeSet<String>,
    /// The backward passes in a row that overflowed.
    overflows: usize,
    /// Whether a batch has reached a layer of a stack that earlier ones had missed.
    has_found_an_expert: bool,
    steps: usize,
    /// Those with a learning rate other than zero.
    real_steps: usize,
    learning_rate: f64,
    /// Whether the last rate was above the one before.
    is_warming: bool,
}

impl Watching {
    pub(super) fn new<M: Module>(recipe: &Recipe, model: &M) -> Result<Self, DeclarationError> {
        // First, since the inventory commits the running statistics that the first forward pass has left pending.
        let mut first: HashMap<_, _> = params::values(model).into_iter().collect();
        let mut judge = Judge::new(recipe.declaration.resolve(roles::inventory(model))?);
        let mut resting = tensors::resting(model, judge.scope());
        for buffer in judge.scope().params().iter().filter(|param| param.role == Role::Buffer) {
            resting.extend(
                first.remove_entry(&buffer.name).map(|(name, value)| (name, stats::fingerprint(&value))),
            );
        }
        Leaves::of(model).show(model, &mut judge);
        Ok(Self {
            watches: judge.open().into_iter().map(|name| (name.to_owned(), Watch::default())).collect(),
            judge,
            resting,
            overflowed: BTreeSet::new(),
            overflows: 0,
            has_found_an_expert: false,
            steps: 0,
            real_steps: 0,
            learning_rate: f64::INFINITY,
            is_warming: false,
        })
    }

    /// Takes the gradients of one backward pass.
    pub(super) fn see<M: Module>(
        &mut self,
        model: &M,
        gradient: impl Fn(&str, &AnyTensor) -> Option<AnyTensor>,
    ) {
        let mut seen = Vec::new();
        for (name, value) in params::values(model) {
            if self.judge.scope().expects(&name) && value.is_trainable() {
                let gradient = gradient(&name, &value);
                seen.push((gradient.map(|gradient| (stats::norm(&gradient), gradient)), name, value));
            }
        }
        let norms = || seen.iter().filter_map(|(gradient, name, _)| Some((gradient.as_ref()?.0, name)));
        let broken: Vec<_> =
            norms().filter(|(norm, _)| !norm.is_finite()).map(|(_, name)| name.clone()).collect();
        let global_norm =
            norms().map(|(norm, _)| norm * norm).filter(|square| square.is_finite()).sum::<f64>().sqrt();
        if self.overflows > 0 {
            // A loop that skips a step need not say so.
            self.watches.values_mut().for_each(Watch::discard);
            self.overflowed.clear();
        }
        self.overflows = if broken.is_empty() { 0 } else { self.overflows + 1 };
        self.overflowed.extend(broken);

        for (gradient, name, value) in seen {
            let norm = gradient.as_ref().map(|(norm, _)| *norm);
            self.judge.learn(&name, |facts| {
                // Only from its first hit on, since a zero tensor holds a gradient back for some steps.
                facts.hits += usize::from(norm.is_some_and(|norm| norm != 0.0));
                facts.batches += usize::from(facts.hits > 0 || norm.is_none());
            });
            let Some(((norm, gradient), watch)) = gradient.zip(self.watches.get_mut(&name)) else { continue };
            let is_faint =
                norm < Tolerances::CPU.noise_share * global_norm || global_norm < LEAST_GLOBAL_NORM;
            let signal = match norm {
                0.0 => Signal::Zero,
                _ if !norm.is_finite() => Signal::NonFinite,
                // Behind a zero matrix that has only begun to move, a real gradient is as small as noise.
                _ if is_faint && !watch.was_zero => Signal::Noise,
                _ => Signal::Real,
            };
            watch.see(&value, &gradient, norm, signal);
            if signal == Signal::Real {
                self.see_slices(&name, &gradient);
            }
        }
    }

    fn see_slices(&mut self, name: &str, gradient: &AnyTensor) {
        let experts = |judge: &Judge| match (judge.scope().get(name)?.role, &judge.facts(name)?.reach) {
            (Role::Stack { axis }, Some(Reach::Part(axes))) => Some(axes[axis].clone()),
            _ => None,
        };
        let before = experts(&self.judge);
        // It cannot draw other weights, with which a faint slice might turn out to be sound.
        tensors::show_reach(&mut self.judge, name, gradient, 0.0);
        self.has_found_an_expert |= before.is_some() && experts(&self.judge) != before;
    }

    /// Takes the model after a step, unless the loop has skipped that step for an overflow.
    pub(super) fn update<M: Module>(&mut self, model: &M, learning_rate: f64) {
        let weights = params::values(model);
        let mut overflowed = std::mem::take(&mut self.overflowed);
        if !overflowed.is_empty() && self.overflows < MOST_OVERFLOWS {
            let has_stepped = weights.iter().any(|(name, weight)| {
                let has_broken = overflowed.contains(name) && !stats::norm(weight).is_finite();
                has_broken || self.watches.get(name).is_some_and(|watch| watch.has_changed(weight))
            });
            if !has_stepped {
                return;
            }
        }
        self.steps += 1;
        self.real_steps += usize::from(learning_rate != 0.0);
        (self.is_warming, self.learning_rate) = (learning_rate > self.learning_rate, learning_rate);

        // A bias that is added and taken off again has no gradient, while the weight beside it has one.
        let live_layers = self.watches.iter().filter(|(_, watch)| watch.signal() == Signal::Real);
        let live_layers: HashSet<_> = live_layers.map(|(name, _)| layer_of(name).to_owned()).collect();
        let mut step = StepObservation::new(Stage::Live);
        for (name, weight) in weights {
            let has_overflowed = overflowed.remove(&name);
            if let Some(watch) = self.watches.get_mut(&name) {
                if live_layers.contains(layer_of(&name)) {
                    self.judge.learn(&name, |facts| facts.cancels = Some(true));
                }
                step.params.push((name, watch.end_step(&weight, learning_rate)));
            } else if has_overflowed {
                step.params.push((name, Observation { signal: Signal::NonFinite, ..Observation::default() }));
            }
        }
        self.judge.observe(step);
        self.compare_resting(model, |param| param.is_exempt(Verdict::Averaged));

        let needs = [Need::Gradient, Need::Slices, Need::Steps];
        let pending: HashSet<_> = needs.into_iter().flat_map(|need| self.judge.pending(need)).collect();
        let scope = self.judge.scope();
        let is_inert = |name: &str| scope.get(name).is_some_and(|param| param.is_exempt(Verdict::Inert));
        self.watches.retain(|name, _| pending.contains(name.as_str()) || is_inert(name));
    }

    /// Tells the judge whether the `selected` ones of the resting tensors have changed.
    fn compare_resting<M: Module>(&mut self, model: &M, selected: fn(&Declared) -> bool) {
        for (name, hash) in tensors::resting_of(model, self.judge.scope(), selected) {
            let has_changed = self.resting.get(&name) != Some(&hash);
            self.judge.learn(&name, |facts| facts.has_changed = Some(has_changed));
        }
    }

    pub(super) fn is_over(&self, patience: usize) -> bool {
        let failures = self.judge.failures();
        let is_waiting = |need| !self.judge.pending(need).is_empty();
        let is_broken = failures.iter().any(|(_, failure)| failure.verdict == Verdict::NonFinite);
        if is_broken || ![Need::Gradient, Need::Slices, Need::Steps].into_iter().any(is_waiting) {
            return true;
        }
        let lacks_more_than_steps = {
            let slow = self.judge.pending(Need::Steps);
            failures.iter().any(|(name, _)| !slow.contains(name))
        };
        if lacks_more_than_steps {
            self.has_waited(self.patience_for_batches(patience))
        } else {
            self.has_waited(patience) && (failures.is_empty() || !self.is_warming)
        }
    }

    fn patience_for_batches(&self, patience: usize) -> usize {
        if self.judge.is_routed() || self.has_found_an_expert {
            ROUTED.saturating_mul(patience)
        } else {
            patience
        }
    }

    /// A rate that is still zero after all these steps is no warm-up.
    fn has_waited(&self, patience: usize) -> bool {
        self.real_steps >= patience || (self.real_steps == 0 && self.steps >= patience)
    }

    pub(super) fn conclude<M: Module>(mut self, model: &M, patience: usize) -> CellReport {
        if self.overflows >= MOST_OVERFLOWS && !self.overflowed.is_empty() {
            self.update(model, 0.0);
        }
        // This commits the running statistics of the last forward pass.
        drop(model.valid());
        self.compare_resting(model, |_| true);
        if !self.has_waited(self.patience_for_batches(patience)) {
            self.judge.cut_short(Need::Gradient);
            self.judge.cut_short(Need::Slices);
        }
        if !self.has_waited(patience) || self.is_warming {
            self.judge.cut_short(Need::Steps);
        }
        self.judge.leave_unchecked("the values of the gradients, other ranks, and later steps");
        self.judge.report(ID)
    }
}
