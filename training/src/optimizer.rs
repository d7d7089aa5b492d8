//! Update rules. Their state is kept by parameter name, since Burn's ids do not survive a weights file.

use std::any::Any;
use std::sync::Arc;

use burn::optim::{Optimizer as BurnOptimizer, RecordState, StateSink, StateSource};
use burn::tensor::{DType, Device, TensorData};
use gradzoo_ops::AnyTensor;
use gradzoo_ops::nn::{FusedAdamW, SmallAdamW};

use crate::error::require;
use crate::prodigy::{Estimate, ProdigyStep};
use crate::{Prodigy, TrainError};

/// AdamW with torch's defaults: betas 0.9 and 0.999, epsilon 1e-8, weight decay 0.01. Burn's own differ.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    betas: (f32, f32),
    epsilon: f32,
    weight_decay: f32,
    is_small: bool,
}

impl Default for AdamW {
    fn default() -> Self {
        Self { betas: (0.9, 0.999), epsilon: 1e-8, weight_decay: 0.01, is_small: false }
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

    /// Keeps each value of the two moments in a byte, on the host. The state then takes a quarter of the memory.
    pub fn in_8_bits(self) -> Self {
        Self { is_small: true, ..self }
    }

    /// Whether its moments are [in 8 bits](Self::in_8_bits).
    pub fn is_in_8_bits(&self) -> bool {
        self.is_small
    }
}

/// An update rule: [`AdamW`], [`Prodigy`], or any of Burn's.
#[derive(Clone, Debug)]
pub struct Optimizer(Choice);

#[derive(Clone, Debug)]
enum Choice {
    AdamW(AdamW),
    Prodigy(Prodigy),
    Other(Arc<dyn Rule>),
}

impl From<AdamW> for Optimizer {
    fn from(settings: AdamW) -> Self {
        Self(Choice::AdamW(settings))
    }
}

impl From<Prodigy> for Optimizer {
    fn from(settings: Prodigy) -> Self {
        Self(Choice::Prodigy(settings))
    }
}

impl Optimizer {
    /// Wraps what one of Burn's optimizer configs builds, or an optimizer of your own.
    pub fn from_burn(optimizer: impl BurnOptimizer) -> Self {
        Self(Choice::Other(Arc::new(optimizer)))
    }

    pub(crate) fn validate(&self) -> Result<(), TrainError> {
        let AdamW { betas, epsilon, weight_decay, is_small } = match self.0 {
            Choice::AdamW(adam) | Choice::Prodigy(Prodigy { adam, .. }) => adam,
            Choice::Other(_) => return Ok(()),
        };
        if let Some(Prodigy { beta3, .. }) = self.prodigy() {
            require(!is_small, "Prodigy's moments", "32 bits", 8)?;
            let beta3 = beta3.unwrap_or_default();
            require((0.0..1.0).contains(&beta3), "Prodigy's beta3", "a number from 0 to below 1", beta3)?;
        }
        let is_rate = |beta| (0.0..1.0).contains(&beta);
        require(is_rate(betas.0) && is_rate(betas.1), "AdamW betas", "numbers from 0 to below 1", betas)?;
        require(epsilon > 0.0 && epsilon.is_finite(), "AdamW epsilon", "a positive number", epsilon)?;
        let decays = weight_decay >= 0.0 && weight_decay.is_finite();
        require(decays, "AdamW weight decay", "a finite number, zero or more", weight_decay)
    }

    pub(crate) fn prodigy(&self) -> Option<Prodigy> {
        if let Choice::Prodigy(prodigy) = self.0 { Some(prodigy) } else { None }
    }

    /// The same with another weight decay, unless it is one of Burn's.
    pub(crate) fn with_weight_decay(&self, decay: f32) -> Option<Self> {
        match self.0 {
            Choice::AdamW(adam) => Some(adam.weight_decay(decay).into()),
            Choice::Prodigy(prodigy) => Some(prodigy.like(prodigy.adam.weight_decay(decay)).into()),
            Choice::Other(_) => None,
        }
    }

    /// The rule of one step, in which Prodigy's `estimate` comes to `next_distance`.
    pub(crate) fn rule(&self, estimate: Estimate, next_distance: f64) -> Arc<dyn Rule> {
        match self.0 {
            Choice::Other(ref rule) => rule.clone(),
            Choice::Prodigy(settings) => Arc::new(ProdigyStep { settings, estimate, next_distance }),
            Choice::AdamW(AdamW { betas, epsilon, weight_decay, is_small: true }) => {
                Arc::new(SmallAdamW::new(betas.into(), epsilon, weight_decay))
            }
            Choice::AdamW(AdamW { betas, epsilon, weight_decay, is_small: false }) => {
                Arc::new(FusedAdamW::new(betas.into(), epsilon, weight_decay))
            }
        }
    }

    /// The type of the tensors in its saved state. Burn reads an optimizer's state back only in f32.
    pub(crate) fn stored_dtype(&self) -> DType {
        if matches!(self.0, Choice::AdamW(AdamW { is_small: true, .. })) { DType::U8 } else { DType::F32 }
    }

    /// Whether a saved `tensor` has the size of a part of the state for a weight with this many `values`.
    pub(crate) fn has_part_like(&self, tensor: &TensorData, values: usize) -> bool {
        match self.0 {
            Choice::AdamW(AdamW { is_small: true, .. }) => {
                tensor.num_elements() == SmallAdamW::moment_bytes(values)
            }
            Choice::AdamW(_) | Choice::Prodigy(_) => tensor.num_elements() == values,
            Choice::Other(_) => true,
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
