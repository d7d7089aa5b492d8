//! An exponential moving average (EMA) of the trainable weights.

use std::collections::BTreeMap;

use burn::module::Module;
use gradzoo_ops::{AnyTensor, params, widened};

use crate::Trainer;

/// The decay of diffusers' `EMAModel` in a step, counted from 0. The first step copies the weights, and the decay then rises to 0.9999.
pub fn ema_decay(step: u64) -> f64 {
    if step == 0 { 0.0 } else { ((1.0 + step as f64) / (10.0 + step as f64)).min(0.9999) }
}

/// By name, in f32 at least and without autodiff. It is empty in a trainer without an EMA.
#[derive(Clone, Default)]
pub(crate) struct Average(pub(crate) BTreeMap<String, AnyTensor>);

impl Average {
    pub(crate) fn of<M: Module>(model: &M) -> Self {
        let trainable = params::values(model).into_iter().filter(|(_, weight)| weight.is_trainable());
        Self(trainable.map(|(name, weight)| (name, wide(&weight))).collect())
    }

    pub(crate) fn follow<M: Module>(&mut self, model: &M, decay: f64) {
        for (name, weight) in params::values(model) {
            if let Some(average) = self.0.get_mut(&name) {
                let (earlier, now) = (average.clone().flatten(), wide(&weight).flatten());
                let next = if decay == 0.0 { now } else { earlier.clone() - (earlier - now) * (1.0 - decay) };
                *average = AnyTensor::from(next).reshape(&weight.shape());
            }
        }
    }
}

fn wide(weight: &AnyTensor) -> AnyTensor {
    AnyTensor::from(widened(weight.without_autodiff().flatten())).reshape(&weight.shape())
}

impl<M: Module> Trainer<M> {
    /// The [EMA](crate::StepConfig::ema) of the weight `name`, if there is one.
    pub fn average_of(&self, name: &str) -> Option<&AnyTensor> {
        self.average.0.get(name)
    }

    /// The replica with the [EMA](crate::StepConfig::ema) in the place of its trainable weights, or without one as it is.
    pub fn averaged_model(&self) -> M {
        params::map(self.model.clone(), |name, weight| {
            Some(self.average_of(name)?.clone().cast(weight.dtype()).in_place_of(weight))
        })
    }
}
