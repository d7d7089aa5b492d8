//! Prodigy, by Mishchenko and Defazio: Adam that estimates its own step size from how far the weights have come.

use burn::optim::{Optimizer as BurnOptimizer, RecordState, StateSink, StateSource};
use burn::tensor::{Device, Tensor};
use gradzoo_ops::{AnyTensor, widened};

use crate::AdamW;
use crate::optimizer::State;

/// Where the estimate starts.
const FIRST_DISTANCE: f64 = 1e-6;
/// The names of a [`Memory`]'s tensors in a file.
const PARTS: [&str; 4] = ["moment_1", "moment_2", "gradient_sum", "start"];

/// Prodigy, with the settings of diffusers' scripts. The learning rate multiplies its estimate, and should be about 1.
///
/// Its weight decay is decoupled, as in AdamW. One that is added to the gradient would swamp that of a new adapter.
#[derive(Clone, Copy, Debug)]
pub struct Prodigy {
    pub(crate) adam: AdamW,
    pub(crate) beta3: Option<f64>,
    corrects_bias: bool,
    safeguards: bool,
}

impl Default for Prodigy {
    fn default() -> Self {
        Self { adam: AdamW::new(), beta3: None, corrects_bias: true, safeguards: true }
    }
}

impl Prodigy {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the betas, the epsilon and the weight decay of `adam`.
    pub fn like(self, adam: AdamW) -> Self {
        Self { adam, ..self }
    }

    /// Sets the decay rate of the sums behind the estimate. The default is the root of the second beta.
    pub fn beta3(self, beta3: f64) -> Self {
        Self { beta3: Some(beta3), ..self }
    }

    /// Sets whether it undoes the moments' start at zero, as Adam does. By default it does.
    pub fn bias_correction(self, corrects_bias: bool) -> Self {
        Self { corrects_bias, ..self }
    }

    /// Sets whether a warm-up is kept from inflating the estimate. By default it is.
    pub fn safeguard_warmup(self, safeguards: bool) -> Self {
        Self { safeguards, ..self }
    }

    /// The third beta, and whether it corrects the bias and safeguards the warm-up.
    pub fn settings(&self) -> (f64, [bool; 2]) {
        let ([_, beta2], ..) = self.adam.settings();
        (self.beta3.unwrap_or(f64::from(beta2).sqrt()), [self.corrects_bias, self.safeguards])
    }
}

/// What Prodigy remembers of all parameters together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Estimate {
    /// Of the way from the first weights to a solution, for each element. It never falls.
    pub(crate) distance: f64,
    /// The decayed sum of the gradients' products with the way back to the first weights.
    pub(crate) progress: f64,
    /// The steps that have moved anything.
    pub(crate) steps: u64,
}

impl Estimate {
    pub(crate) const START: Self = Self { distance: FIRST_DISTANCE, progress: 0.0, steps: 0 };

    /// Whether it may still be on its way up to a step size that is usual for AdamW, after the trainer's `steps`.
    ///
    /// It stays at its start for dozens of steps. Meanwhile an adapter's up matrix is so small that the gradient of
    /// the down matrix can lie below Adam's epsilon.
    pub(crate) fn is_warming_up(self, steps: u64) -> bool {
        self.distance < 1e-4 && steps < 200
    }
}

/// What it remembers of one parameter. All are flat.
#[derive(Clone)]
pub(crate) struct Memory {
    moment_1: Tensor<1>,
    moment_2: Tensor<1>,
    gradient_sum: Tensor<1>,
    start: Tensor<1>,
}

/// One step. All parameters are first [measured](Self::measure) for the next estimate, and then updated.
#[derive(Clone, Copy)]
pub(crate) struct ProdigyStep {
    pub(crate) settings: Prodigy,
    pub(crate) estimate: Estimate,
    pub(crate) next_distance: f64,
}

impl ProdigyStep {
    /// A parameter's part of the new progress, and of the size of the gradients' sum: `[2]`.
    pub(crate) fn measure(
        &self,
        rate: f64,
        weight: &AnyTensor,
        gradient: AnyTensor,
        state: Option<&State>,
    ) -> Tensor<1> {
        let weight = weight.without_autodiff().flatten();
        let gradient = gradient.flatten();
        let memory = state.and_then(|state| state.downcast_ref::<Memory>());
        let Memory { gradient_sum, start, .. } = memory.cloned().unwrap_or_else(|| Memory::new(&weight));
        let progress = widened(gradient.clone() * (start - weight)).sum();
        Tensor::cat(vec![progress, widened(self.sum(rate, gradient_sum, gradient)).abs().sum()], 0)
    }

    /// The estimate after a step in which all parameters together have these measures. Without a `size` there is no step.
    pub(crate) fn next(&self, rate: f64, [progress, size]: [f64; 2]) -> Option<Estimate> {
        if size == 0.0 || rate == 0.0 {
            return None;
        }
        let Estimate { distance, progress: earlier, steps } = self.estimate;
        let (beta3, _) = self.settings.settings();
        let progress = beta3 * earlier + distance / FIRST_DISTANCE * self.step_size(rate) * progress;
        Some(Estimate { distance: distance.max(progress / size), progress, steps: steps + 1 })
    }

    fn step_size(&self, rate: f64) -> f64 {
        let (betas, ..) = self.settings.adam.settings();
        let [first, second] = betas.map(|beta| 1.0 - f64::from(beta).powf(self.estimate.steps as f64 + 1.0));
        let correction = if self.settings.corrects_bias { second.sqrt() / first } else { 1.0 };
        self.estimate.distance * rate * correction
    }

    fn sum(&self, rate: f64, earlier: Tensor<1>, gradient: Tensor<1>) -> Tensor<1> {
        let (distance, (beta3, _)) = (self.estimate.distance, self.settings.settings());
        let step_size = if self.settings.safeguards { distance } else { self.step_size(rate) };
        earlier * beta3 + gradient * (distance / FIRST_DISTANCE * step_size)
    }
}

impl Memory {
    fn new(weight: &Tensor<1>) -> Self {
        let zeros = weight.zeros_like();
        Self { moment_1: zeros.clone(), moment_2: zeros.clone(), gradient_sum: zeros, start: weight.clone() }
    }
}

impl RecordState for Memory {
    fn state_flatten(&self, prefix: &str, out: &mut StateSink) {
        for (name, part) in
            PARTS.iter().zip([&self.moment_1, &self.moment_2, &self.gradient_sum, &self.start])
        {
            out.push_tensor(prefix, name, part.to_data());
        }
    }

    fn state_unflatten(prefix: &str, source: &mut StateSource, device: &Device) -> Option<Self> {
        let read = |name| source.take_tensor(prefix, name).filter(|data| data.shape().len() == 1);
        let [moment_1, moment_2, gradient_sum, start] =
            PARTS.map(read).map(|data| Some(Tensor::from_data(data?, device)));
        Some(Self { moment_1: moment_1?, moment_2: moment_2?, gradient_sum: gradient_sum?, start: start? })
    }
}

impl BurnOptimizer for ProdigyStep {
    type State<const D: usize> = Memory;

    fn step<const D: usize>(
        &self,
        rate: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<Memory>,
    ) -> (Tensor<D>, Option<Memory>) {
        let (shape, weight) = (weight.dims(), weight.flatten::<1>(0, D - 1));
        let gradient = gradient.flatten::<1>(0, D - 1);
        let memory = state.unwrap_or_else(|| Memory::new(&weight));
        let (betas, epsilon, decay) = self.settings.adam.settings();
        let [beta1, beta2] = betas.map(f64::from);

        let scaled = gradient.clone() * self.estimate.distance;
        let moment_1 = memory.moment_1 * beta1 + scaled.clone() * (1.0 - beta1);
        let moment_2 = memory.moment_2 * beta2 + scaled.square() * (1.0 - beta2);
        let direction =
            moment_1.clone() / (moment_2.clone().sqrt() + self.next_distance * f64::from(epsilon));
        let step_size = self.step_size(rate);
        let shrinking = f64::from(decay) * step_size;
        let updated = weight.clone() - weight * shrinking - direction * step_size;

        let gradient_sum = self.sum(rate, memory.gradient_sum, gradient);
        (updated.reshape(shape), Some(Memory { moment_1, moment_2, gradient_sum, start: memory.start }))
    }

    fn to_device<const D: usize>(memory: Memory, device: &Device) -> Memory {
        Memory {
            moment_1: memory.moment_1.to_device(device),
            moment_2: memory.moment_2.to_device(device),
            gradient_sum: memory.gradient_sum.to_device(device),
            start: memory.start.to_device(device),
        }
    }
}
