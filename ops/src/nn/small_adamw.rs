//! AdamW whose state takes a quarter of the memory.

use burn::optim::{Optimizer, RecordState, StateSink, StateSource};
use burn::store::burn_pack::Scalar;
use burn::tensor::{DType, Device, Tensor, TensorData};

use crate::cpu::elements::AdamStep;
use crate::cpu::small_floats;

/// AdamW with a byte for each value of its two moments. They are kept and updated on the host, whatever the device.
#[derive(Clone, Copy, Debug)]
pub struct SmallAdamW {
    betas: [f32; 2],
    epsilon: f32,
    weight_decay: f32,
}

/// What [`SmallAdamW`] remembers about one weight.
#[derive(Clone, Debug)]
pub struct SmallMoments {
    time: u64,
    moments: [Vec<u8>; 2],
}

const PARTS: [&str; 2] = ["small_moment_1", "small_moment_2"];

impl SmallAdamW {
    /// With these settings.
    pub fn new(betas: [f32; 2], epsilon: f32, weight_decay: f32) -> Self {
        Self { betas, epsilon, weight_decay }
    }

    /// The bytes of each moment of a weight with this many `values`.
    pub fn moment_bytes(values: usize) -> usize {
        small_floats::stored_length(values)
    }
}

impl Optimizer for SmallAdamW {
    type State<const D: usize> = SmallMoments;

    fn step<const D: usize>(
        &self,
        rate: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<SmallMoments>,
    ) -> (Tensor<D>, Option<SmallMoments>) {
        let (shape, device, dtype) = (weight.dims(), weight.device(), weight.dtype());
        let zeros = || vec![0; Self::moment_bytes(shape.iter().product())];
        let mut state = state.unwrap_or_else(|| SmallMoments { time: 0, moments: [zeros(), zeros()] });
        state.time += 1;
        let step = AdamStep::new(self.betas, self.epsilon, self.weight_decay, rate, state.time);
        let [weight, gradient] =
            [weight, gradient].map(|tensor| tensor.into_data().convert_dtype(DType::F32));
        let [weight, gradient] = [&weight, &gradient].map(|data| data.as_slice().expect("it was converted"));
        let moments = state.moments.each_mut().map(Vec::as_mut_slice);
        let updated = small_floats::adam(step, weight, gradient, moments, state.time);
        (Tensor::from_data(TensorData::new(updated, shape), (&device, dtype)), Some(state))
    }

    fn to_device<const D: usize>(state: SmallMoments, _: &Device) -> SmallMoments {
        state
    }
}

impl RecordState for SmallMoments {
    fn state_flatten(&self, prefix: &str, out: &mut StateSink) {
        out.push_scalar(prefix, "time", Scalar::UInt(self.time));
        for (part, moment) in PARTS.iter().zip(&self.moments) {
            out.push_tensor(prefix, part, TensorData::new(moment.clone(), [moment.len()]));
        }
    }

    fn state_unflatten(prefix: &str, source: &mut StateSource, _: &Device) -> Option<Self> {
        let Scalar::UInt(time) = source.take_scalar(prefix, "time")? else { return None };
        let [first, second] = PARTS.map(|part| source.take_tensor(prefix, part));
        Some(Self { time, moments: [first?, second?].map(|moment| moment.as_bytes().to_vec()) })
    }
}
