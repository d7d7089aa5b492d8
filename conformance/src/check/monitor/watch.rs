//! What a monitor remembers about one parameter that should train.

use gradzoo_ops::{AnyTensor, stats};

use crate::Verdict;
use crate::check::ledger::Ledger;
use crate::check::tolerances::Tolerances;
use crate::movement::{Change, Movement, spacing};
use crate::report::Measures;

/// How many of its values are kept, to tell an update from weight decay.
const SAMPLES: usize = 256;

/// The most that any gradient so far has been.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Signal {
    #[default]
    Absent,
    Zero,
    Noise,
    Real,
    NonFinite,
}

#[derive(Default)]
pub(super) struct Watch {
    signal: Signal,
    /// The hash of the weight when it first had a gradient.
    first: Option<u128>,
    has_drifted: bool,
    has_only_shrunk: bool,
    /// Taken at this step's first real gradient.
    pending: Option<Sample>,
    /// The least step that changes a sampled value. Adam's steps are about as large as the learning rate.
    least_step: f64,
    /// Whether a step passed before it had a real gradient.
    was_gated: bool,
    was_zero: bool,
    is_settled: bool,
}

/// The weight where its gradient is largest, in each of some stretches.
struct Sample {
    hash: u128,
    places: Vec<usize>,
    values: Vec<f64>,
    gradient_norm: f64,
}

impl Watch {
    pub(super) fn see(&mut self, weight: &AnyTensor, gradient: &AnyTensor, norm: f64, global_norm: f64) {
        let signal = match norm {
            0.0 => Signal::Zero,
            _ if !norm.is_finite() => Signal::NonFinite,
            _ if norm < Tolerances::CPU.noise_share * global_norm => Signal::Noise,
            _ => Signal::Real,
        };
        self.signal = self.signal.max(signal);
        self.was_zero |= signal == Signal::Zero;
        if self.is_settled || self.pending.is_some() {
            return;
        }
        let hash = stats::fingerprint(weight);
        self.first.get_or_insert(hash);
        // Behind a zero tensor that has only begun to move, a real gradient is as small as noise.
        if signal == Signal::Real || (signal == Signal::Noise && self.was_zero) {
            let sizes: Vec<_> = stats::widen(&gradient.to_data()).into_iter().map(f64::abs).collect();
            let stretch = sizes.len().div_ceil(SAMPLES);
            let largest = |start: usize| {
                (start..sizes.len().min(start + stretch)).max_by(|&a, &b| sizes[a].total_cmp(&sizes[b]))
            };
            let places: Vec<_> =
                (0..sizes.len()).step_by(stretch).filter_map(largest).filter(|&at| sizes[at] > 0.0).collect();
            let values = pick(weight, &places);
            self.least_step = values
                .iter()
                .map(|&value| spacing(value, weight.dtype()) / 4.0)
                .fold(f64::INFINITY, f64::min);
            self.pending = Some(Sample { hash, places, values, gradient_norm: norm });
        }
    }

    /// Gives the parameter a verdict if this step has decided it.
    pub(super) fn update(&mut self, name: &str, weight: &AnyTensor, step: usize, ledger: &mut Ledger) {
        if self.signal == Signal::NonFinite {
            return ledger.fail(
                name,
                Verdict::NonFinite,
                format!("the gradient is not finite in step {step}"),
            );
        }
        if self.is_settled {
            return;
        }
        if !stats::norm(weight).is_finite() {
            return ledger.fail(
                name,
                Verdict::NonFinite,
                format!("the weight is not finite after step {step}"),
            );
        }
        let hash = stats::fingerprint(weight);
        self.has_drifted |= self.first.is_some_and(|first| first != hash);
        let Some(sample) = self.pending.take().filter(|sample| sample.hash != hash) else {
            self.was_gated |= self.signal < Signal::Real;
            return;
        };
        let mut movement = Movement::new(weight.dtype());
        movement.add(&sample.values, &pick(weight, &sample.places));
        self.has_only_shrunk = matches!(movement.change(), Change::Shrunk { is_certain: true, .. });
        if !self.has_only_shrunk {
            self.is_settled = true;
            let verdict = if self.was_gated { Verdict::Gated } else { Verdict::Updated };
            ledger.pass(name, verdict, self.was_gated.then_some(step));
            ledger.measure(name, || Measures::new(Some(sample.gradient_norm), movement.relative_size()));
        }
    }

    pub(super) fn lacks_gradient(&self) -> bool {
        self.signal <= Signal::Zero
    }

    pub(super) fn has_only_noise(&self) -> bool {
        self.signal == Signal::Noise
    }

    /// Why it has not trained.
    pub(super) fn failure(&self, learning_rate: f64) -> (Verdict, &'static str) {
        match self.signal {
            Signal::Absent => (Verdict::NoGradient, "the loss never reached it"),
            Signal::Zero if self.has_drifted => {
                (Verdict::DecayOnly, "it moved, but its gradient was exactly zero")
            }
            Signal::Zero => (Verdict::ZeroGradient, "its gradient was exactly zero"),
            _ if self.has_only_shrunk => {
                (Verdict::NotApplied, "it had a gradient, but only shrank as by weight decay")
            }
            _ if learning_rate > 0.0 && learning_rate < self.least_step => (
                Verdict::RoundedAway,
                "0% of its elements moved, and the learning rate is below their spacing",
            ),
            _ => (Verdict::NotApplied, "it had a gradient, but never moved"),
        }
    }
}

fn pick(weight: &AnyTensor, places: &[usize]) -> Vec<f64> {
    let values = stats::widen(&weight.to_data());
    places.iter().map(|&at| values[at]).collect()
}
