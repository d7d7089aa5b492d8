//! What a monitor measures on one parameter that should train.

use burn::tensor::DType;
use gradzoo_ops::{AnyTensor, stats};
use gradzoo_verdicts::observation::{Agreement, Effect, Observation, Signal, Update};

use crate::movement::spacing;
use crate::tensors;

/// How many of its values are kept, to tell an update from weight decay and to see where it goes.
const SAMPLES: usize = 256;
/// The share of one update that optimizers usually carry over into the next.
const MOMENTUM: f64 = 0.9;

#[derive(Default)]
pub(super) struct Watch {
    /// The most that a gradient of this step has been.
    signal: Signal,
    gradient_norm: Option<f64>,
    /// The hash of the weight before this step.
    hash: Option<u128>,
    /// Whether a gradient has ever been exactly zero.
    pub(super) was_zero: bool,
    /// Where the gradient was largest, in each of some stretches.
    places: Vec<usize>,
    /// The weight there, and the sum of this step's gradients there.
    sample: Option<(Vec<f64>, Vec<f64>)>,
    /// The last step's update there, over its learning rate.
    last_update: Option<Vec<f64>>,
}

impl Watch {
    /// Takes one micro-batch's gradient.
    pub(super) fn see(&mut self, weight: &AnyTensor, gradient: &AnyTensor, norm: f64, signal: Signal) {
        self.signal = self.signal.max(signal);
        self.gradient_norm = Some(norm.max(self.gradient_norm.unwrap_or(0.0)));
        self.was_zero |= signal == Signal::Zero;
        self.hash.get_or_insert_with(|| stats::fingerprint(weight));
        if signal != Signal::Real {
            return;
        }
        let all = tensors::values(gradient);
        if self.sample.is_none() && self.places.iter().all(|&at| all[at] == 0.0) {
            (self.places, self.last_update) = (largest_of_stretches(&all), None);
        }
        let places = &self.places;
        let (_, sum) = self.sample.get_or_insert_with(|| (pick(weight, places), vec![0.0; places.len()]));
        for (sum, &at) in sum.iter_mut().zip(places) {
            *sum += all[at];
        }
    }

    /// Whether `weight` is no longer what it was when this step's first gradient came.
    pub(super) fn has_changed(&self, weight: &AnyTensor) -> bool {
        self.hash.is_some_and(|hash| hash != stats::fingerprint(weight))
    }

    /// Forgets this step's gradients.
    pub(super) fn discard(&mut self) {
        (self.signal, self.gradient_norm, self.hash, self.sample) = (Signal::Absent, None, None, None);
    }

    pub(super) fn signal(&self) -> Signal {
        self.signal
    }

    /// What this step has shown, now that it has left this `weight`.
    pub(super) fn end_step(&mut self, weight: &AnyTensor, learning_rate: f64) -> Observation {
        let mut update = Update {
            is_finite: stats::norm(weight).is_finite(),
            has_changed: self.has_changed(weight),
            effect: Effect::None,
            size: None,
            agreement: None,
            agreement_of_change: None,
        };
        let last_update = self.last_update.take();
        if let Some((before, gradient)) = self.sample.take() {
            let after = pick(weight, &self.places);
            let moves: Vec<_> = after.iter().zip(&before).map(|(after, before)| after - before).collect();
            let against = |moves: &[f64]| Agreement::of(gradient.iter().copied().zip(moves.iter().copied()));
            update.size = Some(length(&moves) / length(&before));
            update.agreement = against(&moves);
            update.effect = effect(&before, &after, weight.dtype(), learning_rate.abs(), update.agreement);
            if learning_rate != 0.0 {
                let own: Vec<_> = moves.iter().map(|own| own / learning_rate.abs()).collect();
                let change = |last: Vec<f64>| {
                    Vec::from_iter(own.iter().zip(last).map(|(own, last)| own - MOMENTUM * last))
                };
                update.agreement_of_change = last_update.map(change).and_then(|change| against(&change));
                self.last_update = Some(own);
            }
        }
        let observation = Observation {
            signal: self.signal,
            gradient_norm: self.gradient_norm,
            update: Some(update),
            ..Default::default()
        };
        self.discard();
        observation
    }
}

fn effect(before: &[f64], after: &[f64], dtype: DType, rate: f64, agreement: Option<Agreement>) -> Effect {
    if before == after {
        // Adam's steps are about as large as the learning rate.
        let is_below = rate > 0.0 && before.iter().all(|&value| rate < spacing(value, dtype) / 4.0);
        return if is_below { Effect::BelowSpacing } else { Effect::None };
    }
    let pairs = || before.iter().copied().zip(after.iter().copied());
    let is_adams_step = agreement.is_some_and(|agreement| agreement.score > 0.9)
        && pairs().all(|(was, now)| (0.7..1.3).contains(&((now - was).abs() / rate)));
    if rate == 0.0 || is_adams_step || pairs().any(|(was, now)| now.abs() > was.abs() || now * was < 0.0) {
        return Effect::Moved;
    }
    // Weight decay takes one share of every element. The product may be rounded twice.
    let (mut least, mut most) = (0.0, f64::INFINITY);
    for (was, now) in pairs().filter(|&(was, _)| was != 0.0) {
        let (share, error) = (1.0 - now / was, 2.0 * spacing(was, dtype) / was.abs());
        (least, most) = ((share - error).max(least), (share + error).min(most));
    }
    if least <= most { Effect::LikeDecay(least / rate, most / rate) } else { Effect::Moved }
}

fn largest_of_stretches(gradient: &[f64]) -> Vec<usize> {
    let stretch = gradient.len().div_ceil(SAMPLES);
    let largest = |start: usize| {
        (start..gradient.len().min(start + stretch))
            .max_by(|&a, &b| gradient[a].abs().total_cmp(&gradient[b].abs()))
    };
    (0..gradient.len()).step_by(stretch).filter_map(largest).filter(|&at| gradient[at] != 0.0).collect()
}

fn pick(weight: &AnyTensor, places: &[usize]) -> Vec<f64> {
    let values = tensors::values(weight);
    places.iter().map(|&at| values[at]).collect()
}

fn length(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>().sqrt()
}
