//! Whether a fine-tune has learnt, as far as its loss and its result show. The monitor judges its steps.

use std::collections::{BTreeMap, HashMap, HashSet};

use burn::module::Module;
use gradzoo_conformance::{CellReport, Report, Verdict};
use gradzoo_families::Trainable;
use gradzoo_ops::{params, stats};

use crate::PipelineError;

/// A model that predicts nothing has a loss of about 1. One this many times that, or the first, has exploded.
const EXPLODED: f64 = 4.0;
/// A first loss above this has exploded itself, before the run was resumed.
const HIGHEST_START: f64 = 10.0;
/// An adapter below this share of its weight is lost in the rounding of f32 when it is merged.
const LEAST_ADAPTER: f64 = f32::EPSILON as f64 / 2.0;
const ADVICE: &str = "raise the learning rate or shorten the warm-up";

/// Notices a loss that explodes.
#[derive(Default)]
pub(super) struct LossWatch {
    first: Option<f64>,
    has_warned: bool,
}

impl LossWatch {
    /// Takes the loss of a step, and returns a warning the first time that it is far too high.
    pub(super) fn see(&mut self, step: u64, loss: f64) -> Option<String> {
        self.first.get_or_insert(loss);
        if self.has_warned {
            return None;
        }
        let warning = self.warning(loss, &format!("in step {step}"));
        self.has_warned = warning.is_some();
        warning
    }

    /// The same for the loss of the result.
    pub(super) fn see_last(&self, loss: f64) -> Option<String> {
        self.warning(loss, "at the end")
    }

    fn warning(&self, loss: f64, when: &str) -> Option<String> {
        let has_exploded = loss > EXPLODED * self.first.unwrap_or(loss).clamp(1.0, HIGHEST_START);
        has_exploded.then(|| {
            format!(
                "the loss has exploded: it is {loss:.3e} {when}, where that of a sound run is below about 1; \
                 the learning rate is probably too high"
            )
        })
    }
}

/// The hashes of the trainable weights before the run's first step.
pub(super) struct Start {
    hashes: HashMap<String, u128>,
    values: usize,
}

impl Start {
    pub(super) fn of(model: &impl Module) -> Self {
        let mut start = Self { hashes: HashMap::new(), values: 0 };
        for (name, value) in params::values(model).into_iter().filter(|(_, value)| value.is_trainable()) {
            start.values += value.shape().iter().product::<usize>();
            start.hashes.insert(name, stats::fingerprint(&value));
        }
        start
    }

    /// How many numbers train.
    pub(super) fn values(&self) -> usize {
        self.values
    }

    /// Refuses a `model` that is no result.
    pub(super) fn check(&self, model: &impl Module) -> Result<(), PipelineError> {
        if let Some(name) = broken_weight(model) {
            return Err(PipelineError::NotLearnt(format!("`{name}` holds an infinity or a NaN")));
        }
        let now = Self::of(model).hashes;
        for (part, names) in self.parts() {
            let unmoved = names.iter().filter(|&&name| now.get(name) == self.hashes.get(name)).count();
            // In the first step of adapters, only the up matrices have a gradient.
            if 2 * unmoved > names.len() {
                return Err(PipelineError::NotLearnt(format!(
                    "{unmoved} of the {} trainable tensors of {part} are as they were; {ADVICE}",
                    names.len()
                )));
            }
        }
        self.check_adapters(model)
    }

    /// The verdict on a run whose `report` has no tensor of some part as trained, since a warm-up excused each of them.
    pub(super) fn unseen_part(&self, report: &Report) -> Option<Report> {
        let verdicts = [Verdict::Updated, Verdict::Gated, Verdict::Surrogate];
        let seen = verdicts.iter().flat_map(|&verdict| report.cells()[0].params_with(verdict));
        let seen = HashSet::<_>::from_iter(seen.map(part_of));
        let part = self.parts().into_keys().find(|part| !seen.contains(part))?;
        let reason = format!("no tensor of {part} was seen to train; {ADVICE}");
        Some(Report::new(vec![CellReport::inconclusive(report.cells()[0].id(), reason)]))
    }

    /// The names of the weights, by their parts.
    fn parts(&self) -> BTreeMap<String, Vec<&str>> {
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for name in self.hashes.keys() {
            parts.entry(part_of(name)).or_default().push(name.as_str());
        }
        parts
    }

    fn check_adapters(&self, model: &impl Module) -> Result<(), PipelineError> {
        let mut components = BTreeMap::<_, Vec<_>>::new();
        for (up_matrix, size) in gradzoo_lora::relative_sizes(model) {
            if let Some((component, _)) =
                up_matrix.split_once('.').filter(|_| self.hashes.contains_key(&up_matrix))
            {
                components.entry(component.to_owned()).or_default().push(size);
            }
        }
        for (component, sizes) in components {
            let lost = sizes.iter().filter(|&&size| size < LEAST_ADAPTER).count();
            if 2 * lost > sizes.len() {
                return Err(PipelineError::NotLearnt(format!(
                    "{lost} of the {} adapters of `{component}` are too small to change the weights that they adapt; \
                     raise --lora_alpha, the learning rate or the number of steps",
                    sizes.len()
                )));
            }
        }
        Ok(())
    }
}

/// The component of a weight, or the token in it. Each is judged by itself, so that a large one cannot hide a small one.
fn part_of(name: &str) -> String {
    let component = name.split('.').next().unwrap_or(name);
    if name.contains(Trainable::TOKEN) {
        format!("the token in `{component}`")
    } else {
        format!("`{component}`")
    }
}

/// The first trainable weight that is not finite.
pub(super) fn broken_weight(model: &impl Module) -> Option<String> {
    let mut trainable = params::values(model).into_iter().filter(|(_, value)| value.is_trainable());
    trainable.find(|(_, value)| !stats::norm(value).is_finite()).map(|(name, _)| name)
}
