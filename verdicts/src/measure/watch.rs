//! What is measured on one parameter that should train.

use super::sample::{Pace, Rates, Sample};
use super::values::Values;
use crate::observation::{Effect, Observation, Signal, Update};

/// The share of one update that optimizers usually carry over into the next.
const MOMENTUM: f64 = 0.9;
/// A gradient that has been noise this often, and has never moved its weight, is known to be noise.
const NOISY_PASSES: usize = 4;
/// It then stays so until it is this many times as large.
const ABOVE_NOISE: f64 = 100.0;
/// A share of fewer elements says little.
const LEAST_SAMPLES: usize = 16;

#[derive(Default)]
pub(super) struct Watch {
    step: Step,
    /// What the step before has left, within one look.
    last: Option<LastStep>,
    /// From the last step that moved it.
    pace: Option<Pace>,
    /// Whether a gradient has ever been exactly zero.
    was_zero: bool,
    is_declared_inert: bool,
    /// Whether an earlier look has shown that it trains.
    has_trained: bool,
    noisy_passes: usize,
    largest_noise: f64,
    moved_share: Option<f64>,
    first_hash: Option<u128>,
    /// The hash of the weight after the last step that was watched, if that did not change it.
    resting_hash: Option<u128>,
}

#[derive(Default)]
struct Step {
    /// The hash of the weight before it.
    hash: Option<u128>,
    /// The most that one of its gradients has been.
    signal: Signal,
    gradient_norm: Option<f64>,
    sample: Option<Sample>,
}

struct LastStep {
    /// The hash of the weight before it.
    hash: u128,
    places: Vec<usize>,
    /// The update at those places, over the learning rate.
    update: Option<Vec<f64>>,
    /// Whether clipping may rightly take the update back.
    is_at_a_bound: bool,
}

impl Watch {
    pub(super) fn behind_a_zero() -> Self {
        Self { was_zero: true, ..Self::default() }
    }

    pub(super) fn declared_inert() -> Self {
        Self { is_declared_inert: true, ..Self::default() }
    }

    pub(super) fn is_declared_inert(&self) -> bool {
        self.is_declared_inert
    }

    pub(super) fn begin_look(&mut self, has_trained: bool) {
        self.has_trained = has_trained;
        (self.step, self.last) = (Step::default(), None);
    }

    /// Forgets the gradients so far. If the last step moved the weight, it says whether that has been kept.
    pub(super) fn begin_step(&mut self, weight: &impl Values) -> Option<bool> {
        let hash = weight.fingerprint();
        self.first_hash.get_or_insert(hash);
        self.step = Step { hash: Some(hash), ..Step::default() };
        let last = self.last.as_ref()?;
        Some(last.hash != hash || last.is_at_a_bound)
    }

    /// Takes the gradient of one backward pass, which `is_faint` beside the others, and says what it amounts to.
    pub(super) fn see(
        &mut self,
        weight: &impl Values,
        gradient: &impl Values,
        norm: f64,
        is_faint: bool,
    ) -> Signal {
        let is_known_noise = self.pace.is_none()
            && self.noisy_passes >= NOISY_PASSES
            && norm < ABOVE_NOISE * self.largest_noise;
        // Behind a zero matrix that has only begun to move, a real gradient is as small as noise.
        let may_be_waking = self.was_zero && !self.has_trained && !self.is_declared_inert;
        let signal = match norm {
            0.0 => Signal::Zero,
            _ if (is_faint && !may_be_waking) || is_known_noise => Signal::Noise,
            _ => Signal::Real,
        };
        self.step.signal = self.step.signal.max(signal);
        self.step.gradient_norm = Some(norm.max(self.step.gradient_norm.unwrap_or(0.0)));
        match (signal, &mut self.step.sample) {
            (Signal::Zero, _) => self.was_zero = true,
            (Signal::Noise, _) if is_faint => {
                self.noisy_passes += 1;
                self.largest_noise = self.largest_noise.max(norm);
            }
            (Signal::Real, Some(sample)) => sample.add(gradient),
            (Signal::Real, None) => {
                let earlier = self.last.as_ref().map(|last| &last.places[..]);
                self.step.sample = Some(Sample::new(weight, gradient, earlier));
            }
            _ => {}
        }
        signal
    }

    /// Where the last step's gradient was large, if that step moved the weight.
    pub(super) fn last_places(&self) -> &[usize] {
        self.last.as_ref().map_or(&[], |last| &last.places)
    }

    /// Of the elements that were sampled in the last step that moved it, the share that changed.
    pub(super) fn moved_share(&self) -> Option<f64> {
        self.moved_share
    }

    pub(super) fn is_as_at_first(&self, weight: &impl Values) -> bool {
        self.first_hash == Some(weight.fingerprint())
    }

    /// Whether `weight` is no longer what it was when this step began.
    pub(super) fn has_changed(&self, weight: &impl Values) -> bool {
        self.step.hash.is_some_and(|hash| hash != weight.fingerprint())
    }

    /// Whether `weight` has changed since a step in which it stood still.
    pub(super) fn has_moved_unseen(&self, weight: &impl Values) -> bool {
        self.resting_hash.is_some_and(|hash| hash != weight.fingerprint())
    }

    /// What this step has shown, now that it has left this `weight`. Nothing, if that has been told before.
    ///
    /// The gradients of a weight that has not changed are kept, since another optimizer may take them yet.
    pub(super) fn end_step(&mut self, weight: &impl Values, rates: Rates) -> Option<Observation> {
        let hash = self.step.hash?;
        let mut update = Update {
            is_finite: true,
            has_changed: self.has_changed(weight),
            only_shrinks: false,
            is_overdue: false,
            effect: Effect::None,
            size: None,
            agreement: None,
            agreement_of_change: None,
            agreement_of_turn: None,
        };
        update.is_finite = !update.has_changed || weight.is_finite();
        self.last = self.measure(weight, hash, rates, &mut update);
        self.resting_hash = (!update.has_changed).then_some(hash);
        let Step { signal, gradient_norm, .. } = self.step;
        if update.has_changed {
            self.step = Step::default();
        }
        Some(Observation { signal, gradient_norm, update: Some(update), ..Default::default() })
    }

    /// Fills in what the sample shows. If the step has moved it, it returns what the next one is compared with.
    fn measure(
        &mut self,
        weight: &impl Values,
        hash: u128,
        rates: Rates,
        update: &mut Update,
    ) -> Option<LastStep> {
        let sample = self.step.sample.as_ref()?;
        let after = if update.has_changed { weight.pick(&sample.places) } else { sample.before.clone() };
        let moves: Vec<_> = after.iter().zip(&sample.before).map(|(after, before)| after - before).collect();
        update.size = Some(length(&moves) / length(&sample.before));
        update.only_shrinks = sample.only_shrinks(&moves);
        update.agreement = sample.agreement(&moves);
        update.effect = sample.effect(&after, weight.float(), rates.now, update.agreement);
        let is_at_a_bound = self.has_trained && sample.is_at_a_bound();
        if update.effect != Effect::Moved {
            update.is_overdue = sample.must_show(rates.now, weight.float());
            if is_at_a_bound || sample.has_faded(self.pace, rates, weight.float()) {
                update.effect = Effect::Faded;
            }
            if after == sample.before {
                return None;
            }
        }
        let moved = moves.iter().filter(|&&own| own != 0.0).count();
        self.moved_share = (moves.len() >= LEAST_SAMPLES).then(|| moved as f64 / moves.len() as f64);
        let mut own = None;
        if rates.now > 0.0 {
            let new: Vec<_> = moves.iter().map(|own| own / rates.now).collect();
            let last = self.last.take().filter(|last| last.places == sample.places);
            if let Some(last) = last.and_then(|last| last.update) {
                let change: Vec<_> = new.iter().zip(&last).map(|(new, last)| new - MOMENTUM * last).collect();
                update.agreement_of_change = sample.agreement(&change);
                let beyond_rounding = |((new, last), value): ((&f64, &f64), &f64)| {
                    let rounding = 4.0 * weight.float().spacing(*value) / rates.now;
                    if (new - last).abs() > rounding { new - last } else { 0.0 }
                };
                let turn: Vec<_> = new.iter().zip(&last).zip(&after).map(beyond_rounding).collect();
                update.agreement_of_turn = sample.agreement(&turn);
            }
            if update.effect == Effect::Moved {
                self.pace = Some(sample.pace(&moves, rates.now));
            }
            own = Some(new);
        }
        Some(LastStep { hash, places: sample.places.clone(), update: own, is_at_a_bound })
    }
}

fn length(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>().sqrt()
}
