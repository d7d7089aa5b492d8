//! The user's steps taken again by the optimizer alone, soundly or with one of the usual mistakes.

use std::collections::HashMap;

use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer};
use gradzoo_ops::{AnyTensor, params, stats};
use gradzoo_verdicts::Cause;
use gradzoo_verdicts::facts::Departure;

use crate::movement::spacing;
use crate::tensors;

/// A power of two, so that dividing the loss by it rounds nothing.
pub(super) const MICRO_BATCHES: usize = 4;

type Named = HashMap<String, AnyTensor>;

/// One of the user's steps.
pub(super) struct Trial<M> {
    pub(super) before: M,
    pub(super) after: Named,
    pub(super) rate: f64,
    /// The reference's, for each micro-batch.
    pub(super) gradients: Vec<Named>,
}

#[derive(Clone, Copy)]
pub(super) struct Way {
    pub(super) scaling: Scaling,
    pub(super) mistake: Option<Mistake>,
}

/// What a sound step may do with the sum of its gradients.
#[derive(Clone, Copy)]
pub(super) struct Scaling {
    takes_the_mean: bool,
    clips: bool,
}

impl Scaling {
    pub(super) const ALL: [Self; 4] = [
        Self { takes_the_mean: false, clips: false },
        Self { takes_the_mean: true, clips: false },
        Self { takes_the_mean: true, clips: true },
        Self { takes_the_mean: false, clips: true },
    ];
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mistake {
    NeverCleared,
    NewOptimizer,
    Drops(usize),
    TakesOnly(usize),
    KeepsTheRate,
}

impl Mistake {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let (last, simple) =
            (MICRO_BATCHES - 1, [Self::NeverCleared, Self::NewOptimizer, Self::KeepsTheRate]);
        simple.into_iter().chain((0..=last).map(Self::Drops)).chain([0, last].map(Self::TakesOnly))
    }

    pub(super) fn cause(self, params: &[&str]) -> Cause {
        let accumulate = "add the gradients of every micro-batch before the optimizer's step";
        let (cause, fix) = match self {
            Self::NeverCleared => (
                "the gradients are never cleared: each step also has those of all steps before it".to_owned(),
                "begin each step with an empty sum, as `GradientsAccumulator::grads` leaves it",
            ),
            Self::NewOptimizer => (
                "the optimizer is made anew in each step, and so has no moments".to_owned(),
                "make it once, before the loop, and step that one and not a clone",
            ),
            Self::KeepsTheRate => (
                "the step keeps its first learning rate".to_owned(),
                "give the optimizer the rate that is passed in",
            ),
            Self::Drops(index) => {
                (format!("micro-batch {} of {MICRO_BATCHES} is dropped", index + 1), accumulate)
            }
            Self::TakesOnly(index) => (
                format!("all micro-batches are dropped but number {} of {MICRO_BATCHES}", index + 1),
                accumulate,
            ),
        };
        Cause::new(cause, fix, params)
    }

    fn drops(self, index: usize) -> bool {
        self == Self::Drops(index) || matches!(self, Self::TakesOnly(only) if only != index)
    }
}

/// How far the user's updates of the tensors `names` are from those of this `way`.
pub(super) fn departures<M: Module>(
    trials: &[Trial<M>],
    new_optimizer: &dyn Fn() -> ModuleOptimizer,
    way: Way,
    names: &[&str],
    allowed: f64,
) -> HashMap<String, Departure> {
    let (mut optimizer, mut sum) = (new_optimizer(), Named::new());
    let mut departures = HashMap::<String, Departure>::new();
    for (step, trial) in (1..).zip(trials) {
        if way.mistake != Some(Mistake::NeverCleared) {
            sum.clear();
        }
        if way.mistake == Some(Mistake::NewOptimizer) {
            optimizer = new_optimizer();
        }
        let rate = if way.mistake == Some(Mistake::KeepsTheRate) { trials[0].rate } else { trial.rate };
        let gradients = way.add(trial, &mut sum);
        let updated = optimizer.step(rate, trial.before.clone(), for_burn(&trial.before, &gradients));
        let [before, due] = [&trial.before, &updated].map(|model| Named::from_iter(params::values(model)));
        for &name in names {
            let Some((gradient, after)) = gradients.get(name).zip(trial.after.get(name)) else { continue };
            let error = error(&before[name], &due[name], after, gradient);
            let stands_still = stats::fingerprint(after) == stats::fingerprint(&before[name]);
            let own = Departure { step, error, allowed, stands_still };
            let worst = departures.entry(name.to_owned()).or_insert(own);
            let stands_still = worst.stands_still && stands_still;
            if error.is_nan() || error > worst.error {
                *worst = own;
            }
            worst.stands_still = stands_still;
        }
    }
    departures
}

impl Way {
    /// Adds the trial's gradients to `sum`, and returns what the optimizer gets.
    fn add<M>(self, trial: &Trial<M>, sum: &mut Named) -> Named {
        let is_taken = |(index, _): &(usize, _)| self.mistake.is_none_or(|mistake| !mistake.drops(*index));
        for (name, gradient) in trial.gradients.iter().enumerate().filter(is_taken).flat_map(|(_, own)| own) {
            let total =
                sum.remove(name).map_or_else(|| gradient.clone(), |earlier| earlier + gradient.clone());
            sum.insert(name.clone(), total);
        }
        let mut factor = if self.scaling.takes_the_mean { (MICRO_BATCHES as f64).recip() } else { 1.0 };
        if self.scaling.clips {
            let norm = sum.values().map(|own| stats::norm(own).powi(2)).sum::<f64>().sqrt();
            factor = factor.min(norm.recip());
        }
        sum.iter().map(|(name, own)| (name.clone(), own.clone() * factor)).collect()
    }
}

/// How far the update that was `found` is from the one that is `due`, beyond the rounding of the weights.
///
/// Each element counts by its gradient, since Adam makes a whole step in any direction of one that is only noise.
fn error(before: &AnyTensor, due: &AnyTensor, found: &AnyTensor, gradient: &AnyTensor) -> f64 {
    let dtype = before.dtype();
    let [before, due, found, gradient] = [before, due, found, gradient].map(tensors::values);
    let (mut distance, mut size) = (0.0, 0.0);
    let longest = due.iter().zip(&before).map(|(due, before)| (due - before).abs()).fold(0.0, f64::max);
    let steepest = gradient.iter().fold(0.0, |steepest, own| own.abs().max(steepest));
    for (at, weight) in gradient.iter().enumerate() {
        if !found[at].is_finite() {
            return f64::INFINITY;
        }
        let gap = ((found[at] - due[at]).abs() - spacing(before[at], dtype)).max(0.0);
        // No rounding takes an element further than the longest step goes.
        distance += (gap * if gap > 10.0 * longest { steepest } else { *weight }).powi(2);
        size += (weight * (due[at] - before[at])).powi(2);
    }
    if distance == 0.0 { 0.0 } else { (distance / size).sqrt() }
}

/// `gradients` as Burn's optimizers take them.
fn for_burn<M: Module>(model: &M, gradients: &Named) -> GradientsParams {
    let mut all = GradientsParams::new();
    for param in params::layout(model) {
        if let Some(gradient) = gradients.get(&param.name) {
            gradient.clone().register(param.id, &mut all);
        }
    }
    all
}
