//! Update rules. Their state is kept by parameter name, since Burn's ids do not survive a weights file.

use std::any::Any;
use std::sync::Arc;

use burn::optim::{Optimizer as BurnOptimizer, RecordState, StateSink, StateSource};
use burn::tensor::Device;
use gradzoo_ops::AnyTensor;
use gradzoo_ops::nn::FusedAdamW;

use crate::TrainError;
use crate::error::require;

/// AdamW with torch's defaults: betas 0.9 and 0.999, epsilon 1e-8, weight decay 0.01. Burn's own differ.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    betas: (f32, f32),
    epsilon: f32,
    weight_decay: f32,
}

impl Default for AdamW {
    fn default() -> Self {
        Self { betas: (0.9, 0.999), epsilon: 1e-8, weight_decay: 0.01 }
    }
}

impl AdamW {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The betas, the epsilon and the weight decay.
    pub fn settings(&self) -> ([f32; 2], f32, f32) {
        (self.betas.into(), self.epsilon, self.weight_decay)
    }

    /// Sets the decay rates of the two moments.
    pub fn betas(self, first: f32, second: f32) -> Self {
        Self { betas: (first, second), ..self }
    }

    /// Sets what is added to the root of the second moment.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets the decoupled weight decay.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }
}

/// An update rule: [`AdamW`], or any of Burn's.
#[derive(Clone, Debug)]
pub struct Optimizer(Choice);

#[derive(Clone, Debug)]
enum Choice {
    AdamW(AdamW),
    Other(Arc<dyn Rule>),
}

impl From<AdamW> for Optimizer {
    fn from(settings: AdamW) -> Self {
        Self(Choice::AdamW(settings))
    }
}

impl Optimizer {
    /// Wraps what one of Burn's optimizer configs builds, or an optimizer of your own.
    pub fn from_burn(optimizer: impl BurnOptimizer) -> Self {
        Self(Choice::Other(Arc::new(optimizer)))
    }

    pub(crate) fn validate(&self) -> Result<(), TrainError> {
        let Choice::AdamW(AdamW { betas, epsilon, weight_decay }) = self.0 else {
            return Ok(());
        };
        let is_rate = |beta| (0.0..1.0).contains(&beta);
        require(is_rate(betas.0) && is_rate(betas.1), "AdamW betas", "numbers from 0 to below 1", betas)?;
        require(epsilon > 0.0 && epsilon.is_finite(), "AdamW epsilon", "a positive number", epsilon)?;
        let decays = weight_decay >= 0.0 && weight_decay.is_finite();
        require(decays, "AdamW weight decay", "a finite number, zero or more", weight_decay)
    }

    pub(crate) fn rule(&self) -> Arc<dyn Rule> {
        match &self.0 {
            Choice::Other(rule) => rule.clone(),
            &Choice::AdamW(AdamW { betas, epsilon, weight_decay }) => {
                Arc::new(FusedAdamW::new(betas.into(), epsilon, weight_decay))
            }
        }
    }
}

/// What a rule remembers about one parameter.
pub(crate) type State = Arc<dyn Any + Send + Sync>;

/// One parameter's update. The tensors are without autodiff.
pub(crate) struct Update {
    pub(crate) weight: AnyTensor,
    pub(crate) gradient: AnyTensor,
    pub(crate) state: Option<State>,
    pub(crate) learning_rate: f64,
}

/// One of Burn's optimizers without its types. A weight of a rank other than 2, 3 or 4 is updated flat.
pub(crate) trait Rule: Send + Sync {
    fn update(&self, update: Update) -> (AnyTensor, Option<State>);

    /// The named tensors and numbers of a state.
    fn flatten(&self, state: &State) -> StateSink;

    /// The state for a weight of this `rank`, unless a part is missing.
    fn unflatten(&self, rank: usize, parts: &mut StateSource, device: &Device) -> Option<State>;
}

impl std::fmt::Debug for dyn Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Rule")
    }
}

impl<O: BurnOptimizer> Rule for O {
    fn update(&self, update: Update) -> (AnyTensor, Option<State>) {
        let shape = update.weight.shape();
        match shape.len() {
            2 => step::<O, 2>(self, update),
            3 => step::<O, 3>(self, update),
            4 => step::<O, 4>(self, update),
            _ => {
                let (weight, gradient) = (update.weight.flatten().into(), update.gradient.flatten().into());
                let (weight, state) = step::<O, 1>(self, Update { weight, gradient, ..update });
                (weight.reshape(&shape), state)
            }
        }
    }

    fn flatten(&self, state: &State) -> StateSink {
        fn flatten_as<S: RecordState>(state: &State, parts: &mut StateSink) -> Option<()> {
            state.downcast_ref::<S>().map(|state| state.state_flatten("", parts))
        }
        let mut parts = StateSink::default();
        flatten_as::<O::State<1>>(state, &mut parts)
            .or_else(|| flatten_as::<O::State<2>>(state, &mut parts))
            .or_else(|| flatten_as::<O::State<3>>(state, &mut parts))
            .or_else(|| flatten_as::<O::State<4>>(state, &mut parts));
        parts
    }

    fn unflatten(&self, rank: usize, parts: &mut StateSource, device: &Device) -> Option<State> {
        Some(match rank {
            2 => Arc::new(O::State::<2>::state_unflatten("", parts, device)?),
            3 => Arc::new(O::State::<3>::state_unflatten("", parts, device)?),
            4 => Arc::new(O::State::<4>::state_unflatten("", parts, device)?),
            _ => Arc::new(O::State::<1>::state_unflatten("", parts, device)?),
        })
    }
}

fn step<O: BurnOptimizer, const D: usize>(optimizer: &O, update: Update) -> (AnyTensor, Option<State>) {
    let Update { weight, gradient, state, learning_rate } = update;
    let state = state.and_then(|state| state.downcast::<O::State<D>>().ok()).map(Arc::unwrap_or_clone);
    let (weight, state) =
        optimizer.step::<D>(learning_rate, weight.into_ranked(), gradient.into_ranked(), state);
    (weight.into(), state.map(|state| Arc::new(state) as State))
}
