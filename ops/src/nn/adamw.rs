//! AdamW in one pass over the weights.

use burn::optim::{AdamW, AdamWConfig, AdamWState, AdaptiveMomentumState, Optimizer};
use burn::tensor::{DType, Device, Tensor};

use crate::AnyTensor;
use crate::cpu::elements::AdamStep;
use crate::host::Host;
use crate::step::Place;

/// Burn's AdamW, with its state and its results. In f32 it is one kernel, and not a dozen operations.
#[derive(Clone)]
pub struct FusedAdamW {
    plain: AdamW,
    betas: [f32; 2],
    epsilon: f32,
    weight_decay: f32,
}

impl FusedAdamW {
    /// With these settings.
    pub fn new(betas: [f32; 2], epsilon: f32, weight_decay: f32) -> Self {
        let config = AdamWConfig::new().with_beta_1(betas[0]).with_beta_2(betas[1]).with_epsilon(epsilon);
        Self { plain: config.with_weight_decay(weight_decay).build(), betas, epsilon, weight_decay }
    }

    #[cfg(feature = "gpu")]
    fn on_a_gpu<const D: usize>(
        &self,
        rate: f64,
        weight: &Tensor<D>,
        gradient: &Tensor<D>,
        state: Option<&AdamWState<D>>,
    ) -> Option<(Tensor<D>, AdamWState<D>)> {
        let in_f32 = |tensor: &Tensor<D>| {
            crate::gpu::Buffer::of(&tensor.clone().into()).filter(|own| own.dtype() == DType::F32)
        };
        let weight = in_f32(weight)?;
        let buffer =
            |tensor| in_f32(tensor).filter(|own| own.dims() == weight.dims() && own.is_beside(&weight));
        let (time, moments) = match state {
            Some(AdamWState { momentum }) => {
                (momentum.time + 1, Some([buffer(&momentum.moment_1)?, buffer(&momentum.moment_2)?]))
            }
            None => (1, None),
        };
        let step = AdamStep::new(self.betas, self.epsilon, self.weight_decay, rate, time as u64);
        let new = crate::gpu::elements::adamw(step, &weight, &buffer(gradient)?, moments.as_ref());
        let [weight, moment_1, moment_2] = new.map(Place::into_tensor);
        Some((
            weight,
            AdamWState { momentum: AdaptiveMomentumState { time, moment_1, moment_2, max_moment_2: None } },
        ))
    }
}

impl Optimizer for FusedAdamW {
    type State<const D: usize> = AdamWState<D>;

    fn step<const D: usize>(
        &self,
        rate: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<AdamWState<D>>,
    ) -> (Tensor<D>, Option<AdamWState<D>>) {
        #[cfg(feature = "gpu")]
        if let Some((weight, state)) = self.on_a_gpu(rate, &weight, &gradient, state.as_ref()) {
            return (weight, Some(state));
        }
        let shape = weight.dims();
        let host = |tensor: &Tensor<D>| {
            Host::of(&AnyTensor::from(tensor.clone()))
                .filter(|own| own.dtype() == DType::F32 && own.dims() == shape)
        };
        let zeros = || Some(Host::new(vec![0.0; shape.iter().product()], shape, DType::F32));
        let moments = || match &state {
            Some(AdamWState { momentum }) => {
                Some((momentum.time + 1, host(&momentum.moment_1)?, host(&momentum.moment_2)?))
            }
            None => Some((1, zeros()?, zeros()?)),
        };
        let Some(((time, first, second), (weight, gradient))) =
            host(&weight).zip(host(&gradient)).and_then(|pair| Some((moments()?, pair)))
        else {
            return self.plain.step(rate, weight, gradient, state);
        };
        // The moments can then change in place.
        drop(state);
        let step = AdamStep::new(self.betas, self.epsilon, self.weight_decay, rate, time as u64);
        let mut moments = [first, second].map(Host::into_floats);
        let weight = step.apply(
            &weight.floats(),
            &gradient.floats(),
            moments.each_mut().map(|moment| moment.as_mut()),
        );
        let [moment_1, moment_2] = moments.map(|moment| moment.into_tensor());
        let momentum = AdaptiveMomentumState { time, moment_1, moment_2, max_moment_2: None };
        (Host::new(weight, shape, DType::F32).into_tensor(), Some(AdamWState { momentum }))
    }

    fn to_device<const D: usize>(state: AdamWState<D>, device: &Device) -> AdamWState<D> {
        AdamW::to_device(state, device)
    }
}

impl std::fmt::Debug for FusedAdamW {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FusedAdamW").field("betas", &self.betas).finish_non_exhaustive()
    }
}
