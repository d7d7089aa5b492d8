//! What can still be seen of dropout and the like when no two passes get the same mask.
//!
//! Any mask will do to show that the loss reaches a parameter, and that the gradient is finite. So each batch runs
//! with the random layers and without, and what differs is their work.

use std::collections::{HashMap, HashSet};

use gradzoo_checkpointing::disable;
use gradzoo_ops::{params, stats};
use gradzoo_training::TrainError;
use gradzoo_verdicts::observation::Signal;
use gradzoo_verdicts::{CellReport, Finding, Judge, Verdict};

use super::context::Context;
use super::reference::look;
use crate::Subject;

const LEAST_BATCHES: usize = 4;
/// While some parameter has had no gradient without the random layers. They find one that every tenth batch reaches.
const BATCHES_TO_FIND: usize = 64;
/// A parameter is lost if so many batches reach it only without them. A layer that is dropped nine times in ten is not.
const MISSES: usize = 64;
/// Enough for one that every fourth batch reaches.
const MOST_BATCHES: usize = 6 * MISSES;
/// A gradient below this share of its twin, with them or without, is rounding noise.
const NOISE_SHARE: f64 = 1e-5;

/// What the random layers do to the parameters.
#[derive(Default)]
pub(super) struct Effects {
    /// With what is left of their gradients.
    spoilt: HashMap<String, Signal>,
    /// Those that get a gradient only with them, as a mask's token does.
    dependent: HashSet<String>,
}

/// One parameter on one kind of batch.
#[derive(Default)]
struct Tally {
    /// The batches that reach it without the random layers.
    due: usize,
    /// With them.
    best: Signal,
}

impl Effects {
    pub(super) fn of<S: Subject>(context: Context<'_, S>, primed: &S::Model) -> Result<Self, TrainError> {
        let (mut effects, (wide, model)) = (Self::default(), context.widened(primed));
        for condition in [None].into_iter().chain(context.scope.conditions().into_iter().map(Some)) {
            for (name, tally) in tallies(wide, &model, condition)? {
                if tally.best == Signal::NonFinite || (tally.best < Signal::Real && tally.due >= MISSES) {
                    effects.spoilt.insert(name, tally.best);
                } else if tally.best == Signal::Real && tally.due == 0 {
                    effects.dependent.insert(name);
                }
            }
            // Half precision loses small gradients, so it is asked only whether they are finite.
            if context.is_narrowed() {
                let model = disable(context.working(primed));
                let broken = on_one_batch(context, &model, condition, 0)?.into_iter();
                let broken = broken.filter(|(_, tally)| tally.best == Signal::NonFinite);
                effects.spoilt.extend(broken.map(|(name, tally)| (name, tally.best)));
            }
        }
        Ok(effects)
    }

    pub(super) fn show(&self, judge: &mut Judge) {
        for (name, &signal) in &self.spoilt {
            judge.learn(name, |facts| facts.with_random_layers = Some(signal));
        }
    }

    /// If the `report` fails only since the random layers were off, one parameter that needs them.
    pub(super) fn missed_in<'a>(&self, report: &'a CellReport) -> Option<&'a String> {
        let is_explained = |finding: &Finding| {
            matches!(finding.kind(), Verdict::NoGradient | Verdict::ZeroGradient | Verdict::DecayOnly)
                && finding
                    .params()
                    .iter()
                    .all(|name| self.dependent.contains(name) && !self.spoilt.contains_key(name))
        };
        report.findings().first()?.params().first().filter(|_| report.findings().iter().all(is_explained))
    }
}

fn tallies<S: Subject>(
    context: Context<'_, S>,
    model: &S::Model,
    condition: Option<&str>,
) -> Result<HashMap<String, Tally>, TrainError> {
    let mut tallies = HashMap::<_, Tally>::new();
    for batch in 0..MOST_BATCHES {
        let is_open = |tally: &Tally| match tally.due {
            0 => batch < BATCHES_TO_FIND,
            due => due < MISSES && tally.best < Signal::Real,
        };
        if batch >= LEAST_BATCHES && !tallies.values().any(is_open) {
            break;
        }
        for (name, own) in on_one_batch(context, model, condition, batch)? {
            let tally = tallies.entry(name).or_default();
            (tally.due, tally.best) = (tally.due + own.due, tally.best.max(own.best));
        }
    }
    Ok(tallies)
}

/// A parameter whose gradient is not finite even without the random layers is left out.
fn on_one_batch<S: Subject>(
    context: Context<'_, S>,
    model: &S::Model,
    condition: Option<&str>,
    batch: usize,
) -> Result<Vec<(String, Tally)>, TrainError> {
    let context = context.with_other_data(&format!("random layers {batch}"));
    let with = look(&context, model, context.first_draw(condition))?;
    let without =
        look(&context, &params::without_random_layers(model.clone()), context.first_draw(condition))?;
    let of_param = |name: &String| {
        let plain = without.get(name).map_or(0.0, |gradient| stats::norm(&gradient.value));
        let norm = with.get(name).map(|gradient| stats::norm(&gradient.value));
        let signal = match norm {
            None => Signal::Absent,
            Some(0.0) => Signal::Zero,
            Some(norm) if norm < NOISE_SHARE * plain => Signal::Noise,
            Some(norm) if norm.is_finite() => Signal::Real,
            Some(_) => Signal::NonFinite,
        };
        let due = usize::from(plain > NOISE_SHARE * norm.unwrap_or(0.0));
        plain.is_finite().then(|| (name.clone(), Tally { due, best: signal }))
    };
    Ok(context.scope.expected().filter_map(|param| of_param(&param.name)).collect())
}
