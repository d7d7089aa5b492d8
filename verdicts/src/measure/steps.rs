//! The parameters that should train, from step to step: it measures what the judge asks for.

use std::collections::HashMap;

use super::peers::Peers;
use super::sample::Rates;
use super::values::Values;
use super::watch::Watch;
use crate::facts::Reach;
use crate::observation::{Observation, Signal};
use crate::{CellReport, Factor, Judge, LiveJudge, Role, Verdict};

/// A gradient below this share of the global norm may be rounding noise.
const NOISE_SHARE: f64 = 1e-6;
/// That share in coarse arithmetic, which is the spacing of bf16. Real gradients lie below it too, so it only confirms
/// what is declared inert.
const COARSE_NOISE_SHARE: f64 = 1.0 / 128.0;
/// A global norm below this is itself noise: that of a loss near 1 is about 1e-8.
const LEAST_GLOBAL_NORM: f64 = 3e-7;

/// While its judge [is looking](LiveJudge::is_looking), show it each step: [`begin`](Self::begin), [`see`](Self::see)
/// for each backward pass, and [`end`](Self::end). After any step, tell the judge and call [`advance`](Self::advance).
pub struct Steps {
    /// The judge.
    pub live: LiveJudge,
    watches: HashMap<String, Watch>,
    peers: Peers,
    /// The highest learning rate before the run was resumed.
    earlier_rate: f64,
    /// The share of the global norm up to which a tensor that is declared inert is believed to be so.
    inert_share: f64,
}

/// One trainable parameter in one backward pass.
pub struct Pass<'a, V> {
    /// The dotted name.
    pub name: &'a str,
    /// Its values.
    pub weight: &'a V,
    /// Its gradient with the L2 norm of that, if it has one.
    pub gradient: Option<(V, f64)>,
}

impl<V> Pass<'_, V> {
    fn norm(&self) -> Option<f64> {
        self.gradient.as_ref().map(|&(_, norm)| norm)
    }

    /// Whether its gradient holds an infinity or a NaN.
    pub fn has_overflowed(&self) -> bool {
        self.norm().is_some_and(|norm| !norm.is_finite())
    }
}

impl Steps {
    /// For a run that has so far gone at rates up to `earlier_rate`, if it has taken any steps.
    pub fn new(mut live: LiveJudge, earlier_rate: f64) -> Self {
        // A resumed run has not shown that an adapter's down matrix waits behind an up matrix that began at zero.
        let (is_resumed, mut watches) = (live.steps() > 0, HashMap::new());
        for param in live.judge().scope().expected() {
            let watch = match param.factor {
                _ if param.is_exempt(Verdict::Inert) => Watch::declared_inert(),
                Some(Factor::Down) if is_resumed => Watch::behind_a_zero(),
                _ => Watch::default(),
            };
            watches.insert(param.name.clone(), watch);
        }
        Self { live, watches, peers: Peers::default(), earlier_rate, inert_share: NOISE_SHARE }
    }

    /// Says that the model may compute in half precision or in TF32, where a gradient that cancels leaves far more noise.
    pub fn expect_coarse_arithmetic(&mut self) {
        self.inert_share = COARSE_NOISE_SHARE;
    }

    /// Whether this parameter should train.
    pub fn expects(&self, name: &str) -> bool {
        self.watches.contains_key(name)
    }

    /// Takes a `weight` as it is before the step, and forgets its gradients so far.
    pub fn begin(&mut self, name: &str, weight: &impl Values) {
        if let Some(watch) = self.watches.get_mut(name).filter(|_| self.live.watches(name)) {
            let is_kept = watch.begin_step(weight);
            self.live.judge().learn(name, |facts| facts.is_kept = facts.is_kept.max(is_kept));
        }
    }

    /// Takes the finite gradients of one backward pass, of all parameters that should train.
    pub fn see<V: Values>(&mut self, passes: &[Pass<'_, V>]) {
        let global_norm = passes.iter().filter_map(Pass::norm).map(|norm| norm * norm).sum::<f64>().sqrt();
        let (mut reached, mut missed) = (Vec::new(), Vec::new());
        for own in passes {
            let norm = own.norm().unwrap_or(0.0);
            let is_inert = self.watches.get(own.name).is_some_and(Watch::is_declared_inert);
            let share = if is_inert { self.inert_share } else { NOISE_SHARE };
            let is_faint = norm < share * global_norm || global_norm < LEAST_GLOBAL_NORM;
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

    fn see_one<V: Values>(&mut self, pass: &Pass<'_, V>, is_faint: bool) {
        let (judge, name, norm) = (self.live.judge(), pass.name, pass.norm());
        let has_trained = judge.has_trained(name);
        if !has_trained {
            judge.learn(name, |facts| {
                facts.is_tracked = Some(true);
                // Only from its first hit on, since a zero tensor holds a gradient back for some steps.
                facts.hits += usize::from(norm.is_some_and(|norm| norm != 0.0));
                facts.batches += usize::from(facts.hits > 0 || norm.is_none());
            });
        }
        let (Some((gradient, norm)), Some(watch)) = (&pass.gradient, self.watches.get_mut(name)) else {
            return;
        };
        if watch.see(pass.weight, gradient, *norm, is_faint) == Signal::Real && !has_trained {
            show_slices(judge, name, gradient);
        }
    }

    /// Whether a watched `weight` is no longer what it was when this step began.
    pub fn has_changed(&self, name: &str, weight: &impl Values) -> bool {
        self.live.watches(name) && self.watches[name].has_changed(weight)
    }

    /// What the step has shown of a watched parameter, now that it has left this `weight` at this learning `rate`.
    pub fn end(&mut self, name: &str, weight: &impl Values, rate: f64) -> Option<Observation> {
        let rates = Rates { now: rate.abs(), before_resuming: self.earlier_rate };
        self.watches.get_mut(name).filter(|_| self.live.watches(name))?.end_step(weight, rates)
    }

    /// Where its last gradient was large, if the step has moved it.
    pub fn last_places(&self, name: &str) -> &[usize] {
        self.watches.get(name).map_or(&[], Watch::last_places)
    }

    /// Of the elements that were sampled in the last step that changed it, the share that changed.
    pub fn moved_share(&self, name: &str) -> Option<f64> {
        self.watches.get(name)?.moved_share()
    }

    /// Goes on to the next step. It returns the first verdict, and later ones with something new.
    pub fn advance(&mut self) -> Option<CellReport> {
        let was_looking = self.live.is_looking();
        let report = self.live.advance();
        if self.live.is_looking() && !was_looking {
            for (name, watch) in &mut self.watches {
                watch.begin_look(self.live.judge().has_trained(name));
            }
        }
        report
    }

    /// Takes a `weight` as the run has left it.
    pub fn see_last(&mut self, name: &str, weight: &impl Values) {
        self.begin(name, weight);
        let (judge, Some(watch)) = (self.live.judge(), self.watches.get(name)) else { return };
        let is_staged = judge.scope().get(name).is_some_and(|param| param.is_exempt(Verdict::Staged));
        judge.learn(name, |facts| {
            facts.ends_broken = !weight.is_finite();
            facts.ends_as_it_began = watch.is_as_at_first(weight);
            facts.has_moved_unseen = is_staged && watch.has_moved_unseen(weight);
        });
    }
}

fn show_slices(judge: &mut Judge, name: &str, gradient: &impl Values) {
    judge.learn(name, |facts| {
        if facts.reach != Some(Reach::Whole) {
            facts.add_reach(gradient.reach());
        }
    });
    let (role, reach) =
        (judge.scope().get(name).map(|param| param.role), judge.facts(name).map(|facts| &facts.reach));
    if let (Some(Role::Stack { axis }), Some(Some(Reach::Part(axes)))) = (role, reach)
        && axes[axis].contains(&false)
    {
        judge.run_facts().has_missed_an_expert = true;
    }
}
