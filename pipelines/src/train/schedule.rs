//! How long a run is, and the learning rate of each of its steps.

use std::f64::consts::PI;

use super::FineTune;

/// Where diffusers' polynomial schedule ends.
const POLYNOMIAL_END: f64 = 1e-7;
/// Those of its textual inversion.
const TOKEN_STEPS: u64 = 5000;

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decay {
    /// Not at all.
    Constant,
    /// In a straight line to zero.
    Linear,
    /// In half a wave to zero.
    Cosine,
    /// The same [several times](FineTune::cycles), each from the top.
    CosineWithRestarts,
    /// As a [power](FineTune::power) of the steps that are left, to 1e-7.
    Polynomial,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule<'a> {
    tune: &'a FineTune,
    highest_rate: f64,
    pub(super) steps: u64,
    pub(super) steps_an_epoch: u64,
}

impl<'a> Schedule<'a> {
    /// For an `epoch` of this many samples. The length of a run shapes its decay, so one that `is_early` keeps the length that it had.
    pub(super) fn new(
        tune: &'a FineTune,
        highest_rate: f64,
        epoch: u64,
        per_step: u64,
        is_early: bool,
    ) -> Self {
        let (epochs, steps_an_epoch) =
            (tune.epochs.unwrap_or(if tune.data.is_clip { 500 } else { 100 }), epoch.div_ceil(per_step));
        let usual = if is_early {
            epochs.saturating_mul(epoch).div_ceil(per_step)
        } else if tune.selection.is_token_alone() && tune.epochs.is_none() {
            TOKEN_STEPS
        } else {
            epochs.saturating_mul(steps_an_epoch)
        };
        Self { tune, highest_rate, steps: tune.steps.unwrap_or(usual), steps_an_epoch }
    }

    /// That of a step, counted from 0, as diffusers' schedulers have it.
    ///
    /// Past the end a warm-up goes on, and a decay stays at its last rate.
    pub(super) fn rate(&self, step: u64) -> f64 {
        let FineTune { warm_up, decay, cycles, power, .. } = *self.tune;
        if step < warm_up {
            return self.highest_rate * (step as f64 / warm_up as f64);
        }
        let after = step.min(self.steps - 1).saturating_sub(warm_up);
        let gone = after as f64 / self.steps.saturating_sub(warm_up).max(1) as f64;
        let half_wave = |gone: f64| 0.5 + 0.5 * (PI * gone).cos();
        match decay {
            Decay::Constant => self.highest_rate,
            Decay::Linear => self.highest_rate * (1.0 - gone),
            Decay::Cosine => self.highest_rate * half_wave(gone),
            Decay::CosineWithRestarts => self.highest_rate * half_wave((cycles as f64 * gone).fract()),
            Decay::Polynomial => {
                let end = POLYNOMIAL_END.min(self.highest_rate);
                end + (self.highest_rate - end) * (1.0 - gone).powf(power)
            }
        }
    }

    /// The highest rate of the first `taken` steps.
    pub(super) fn highest_so_far(&self, taken: u64) -> f64 {
        taken.checked_sub(1).map_or(0.0, |last| self.rate(last.min(self.tune.warm_up)))
    }
}
