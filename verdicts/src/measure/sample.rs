//! A few elements of a weight and of its gradients, which show what a step did to it.

use super::values::{Float, Values};
use crate::observation::{Agreement, Effect};

/// How many elements are kept.
const SAMPLES: usize = 256;
/// A rate this many times below its highest has decayed.
const DECAYED: f64 = 16.0;

/// The least update that can be told from rounding and weight decay, around this `value`. In half precision sound
/// updates are only a few spacings.
fn least_update(value: f64, float: Float) -> f64 {
    let spacings = if float.is_half() { 2.0 } else { 16.0 };
    spacings * float.spacing(value)
}

/// One step's values at the places where its gradient is largest.
pub(super) struct Sample {
    pub(super) places: Vec<usize>,
    pub(super) before: Vec<f64>,
    /// The gradient of the first backward pass and of the last. With several optimizers, a step follows only one.
    first: Vec<f64>,
    last: Vec<f64>,
    /// That of all passes.
    sum: Vec<f64>,
}

/// How far a step moved a weight's largest element for each unit of the learning rate, and with how large a gradient.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    distance: f64,
    gradient: f64,
}

/// The learning rate of a step, and the highest before the run was resumed. Neither is negative.
#[derive(Clone, Copy)]
pub(super) struct Rates {
    pub(super) now: f64,
    pub(super) before_resuming: f64,
}

impl Sample {
    /// At the `earlier` places, unless the gradient is zero in all of them.
    pub(super) fn new(weight: &impl Values, gradient: &impl Values, earlier: Option<&[usize]>) -> Self {
        let kept = earlier.map(|places| (places.to_vec(), gradient.pick(places)));
        let (places, own) = match kept {
            Some((places, own)) if largest(&own) > 0.0 => (places, own),
            _ => gradient.peaks(SAMPLES).into_iter().filter(|&(_, value)| value != 0.0).unzip(),
        };
        Self { before: weight.pick(&places), places, first: own.clone(), last: own.clone(), sum: own }
    }

    /// Adds a later backward pass of the same step.
    pub(super) fn add(&mut self, gradient: &impl Values) {
        self.last = gradient.pick(&self.places);
        for (sum, own) in self.sum.iter_mut().zip(&self.last) {
            *sum += own;
        }
    }

    /// How well `moves` go against the gradient that they follow best.
    pub(super) fn agreement(&self, moves: &[f64]) -> Option<Agreement> {
        let against =
            |gradient: &Vec<f64>| Agreement::of(gradient.iter().copied().zip(moves.iter().copied()));
        [&self.first, &self.last, &self.sum]
            .into_iter()
            .filter_map(against)
            .max_by(|a, b| a.score.total_cmp(&b.score))
    }

    pub(super) fn pace(&self, moves: &[f64], rate: f64) -> Pace {
        Pace { distance: largest(moves) / rate, gradient: largest(&self.sum) }
    }

    /// Whether a step at its last `pace` would hardly show now.
    pub(super) fn has_faded(&self, pace: Option<Pace>, rates: Rates, float: Float) -> bool {
        let Some(pace) = pace else {
            // Adam's updates are down to a tenth of its rate.
            let is_small = rates.now < 4.0 * least_update(largest(&self.before), float);
            return rates.now > 0.0 && is_small && DECAYED * rates.now <= rates.before_resuming;
        };
        // SGD's update shrinks with the gradient at once, and Adam's until it has forgotten the larger ones.
        let expected = pace.distance * rates.now * (largest(&self.sum) / pace.gradient).min(1.0);
        rates.now > 0.0 && expected < least_update(largest(&self.before), float)
    }

    /// Whether both SGD and Adam would move it visibly at this `rate`.
    pub(super) fn must_show(&self, rate: f64, float: Float) -> bool {
        rate * largest(&self.sum).min(1.0) > least_update(largest(&self.before), float)
    }

    /// Whether all elements are of one size and pushed outward, as where weights are clipped.
    pub(super) fn is_at_a_bound(&self) -> bool {
        let bound = largest(&self.before);
        let is_held = |gradient: &Vec<f64>| {
            self.before.iter().zip(gradient).all(|(value, own)| value.abs() == bound && value * own < 0.0)
        };
        [&self.first, &self.last, &self.sum].into_iter().any(is_held)
    }

    /// What the gradient did, if the step left these values.
    pub(super) fn effect(
        &self,
        after: &[f64],
        float: Float,
        rate: f64,
        agreement: Option<Agreement>,
    ) -> Effect {
        if self.before == after {
            // Adam's steps are about as large as the learning rate.
            let is_below = rate > 0.0 && self.before.iter().all(|&value| rate < float.spacing(value) / 4.0);
            return if is_below { Effect::BelowSpacing } else { Effect::None };
        }
        let pairs = || self.before.iter().copied().zip(after.iter().copied());
        let is_adams_step = agreement.is_some_and(|agreement| agreement.score > 0.9)
            && pairs().all(|(was, now)| (0.7..1.3).contains(&((now - was).abs() / rate)));
        if rate == 0.0 || is_adams_step || pairs().any(|(was, now)| now.abs() > was.abs() || now * was < 0.0)
        {
            return Effect::Moved;
        }
        // Weight decay takes one share of every element. The product may be rounded twice.
        let (mut least, mut most) = (0.0, f64::INFINITY);
        for (was, now) in pairs().filter(|&(was, _)| was != 0.0) {
            let (share, error) = (1.0 - now / was, 2.0 * float.spacing(was) / was.abs());
            (least, most) = ((share - error).max(least), (share + error).min(most));
        }
        if least <= most { Effect::LikeDecay(least / rate, most / rate) } else { Effect::Moved }
    }

    /// Elements near zero count little, since they may overshoot it.
    pub(super) fn only_shrinks(&self, moves: &[f64]) -> bool {
        Agreement::of(self.before.iter().copied().zip(moves.iter().copied()))
            .is_some_and(|own| own.score > 0.9)
    }
}

fn largest(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}
