//! Whether a fine-tune has learnt, as far as its loss and its result show. The monitor judges its steps.

use std::collections::{BTreeMap, HashMap};

use gradzoo_models::StableDiffusion;
use gradzoo_ops::{params, stats};

use crate::PipelineError;

/// A model that predicts nothing has a loss of about 1. One this many times that, or the first, has exploded.
const EXPLODED: f64 = 4.0;
/// A first loss above this has exploded itself, before the run was resumed.
const HIGHEST_START: f64 = 10.0;
/// An adapter below this share of its weight is lost in the rounding of f32 when it is merged.
const LEAST_ADAPTER: f64 = f32::EPSILON as f64 / 2.0;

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
    pub(super) fn of(model: &StableDiffusion) -> Self {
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
    pub(super) fn check(&self, model: &StableDiffusion) -> Result<(), PipelineError> {
        if let Some(name) = broken_weight(model) {
            return Err(PipelineError::NotLearnt(format!("`{name}` holds an infinity or a NaN")));
        }
        let unmoved =
            Self::of(model).hashes.iter().filter(|(name, hash)| self.hashes.get(*name) == Some(hash)).count();
        // In the first step of adapters, only the up matrices have a gradient.
        if 2 * unmoved > self.hashes.len() {
            return Err(PipelineError::NotLearnt(format!(
                "{unmoved} of {} trainable tensors are as they were; raise the learning rate or shorten the warm-up",
                self.hashes.len()
            )));
        }
        self.check_adapters(model)
    }

    fn check_adapters(&self, model: &StableDiffusion) -> Result<(), PipelineError> {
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

/// The first trainable weight that is not finite.
pub(super) fn broken_weight(model: &StableDiffusion) -> Option<String> {
    let mut trainable = params::values(model).into_iter().filter(|(_, value)| value.is_trainable());
    trainable.find(|(_, value)| !stats::norm(value).is_finite()).map(|(name, _)| name)
}
