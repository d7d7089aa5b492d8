//! What the checker asks a subject's batch to be.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use gradzoo_ops::{AnyTensor, Rng};

/// The randomness, device, float type and kind of one micro-batch.
#[derive(Debug)]
pub struct BatchRequest {
    pub(crate) rng: Rng,
    pub(crate) device: Device,
    pub(crate) dtype: DType,
    pub(crate) condition: Option<String>,
    pub(crate) redraw: Option<Redraw>,
}

/// Gives one sample other data, and leaves the rest of the batch as it would have been.
#[derive(Debug)]
pub(crate) struct Redraw {
    pub(crate) sample: usize,
    pub(crate) samples: usize,
    pub(crate) rng: Rng,
}

impl BatchRequest {
    /// The generator of this micro-batch.
    pub fn rng(&mut self) -> &mut Rng {
        &mut self.rng
    }

    /// The device that the batch must be on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The float type that the batch must have.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The [condition](crate::Recipe::conditional) that the batch must meet, if it is not to be an ordinary one.
    pub fn condition(&self) -> Option<&str> {
        self.condition.as_deref()
    }

    /// Draws a tensor from the standard normal distribution. Its first dimension holds the samples, in order.
    pub fn normal<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        self.normal_of_any_rank(&shape).into_ranked()
    }

    /// Draws whole numbers below `end`, such as token ids or labels. The first dimension holds the samples, in order.
    pub fn indices<const D: usize>(&mut self, shape: [usize; D], end: usize) -> Tensor<D, Int> {
        let count: usize = shape.iter().product();
        let values = self.draw(shape[0], |rng| (0..count).map(|_| rng.below(end) as i64).collect());
        Tensor::from_data(TensorData::new(values, shape), &self.device)
    }

    /// Like [`normal`](Self::normal), for a shape whose rank, 1 or more, is known only at run time.
    pub fn normal_of_any_rank(&mut self, shape: &[usize]) -> AnyTensor {
        let values = self
            .draw(shape[0], |rng| rng.normal(shape, 1.0, &Device::flex()).to_data().iter::<f32>().collect());
        AnyTensor::from_data(TensorData::new(values, shape.to_vec()), &self.device).cast(self.dtype)
    }

    /// Draws data of your own, in a way that lets the checker give [one sample](crate::Checker::independent_samples)
    /// other data.
    ///
    /// Every call of `draw` must return `rows` rows of one fixed length, which hold the samples in order.
    pub fn draw<T: Copy>(&mut self, rows: usize, draw: impl Fn(&mut Rng) -> Vec<T>) -> Vec<T> {
        let mut values = draw(&mut self.rng);
        if let Some(redraw) = self.redraw.as_mut().filter(|redraw| rows.is_multiple_of(redraw.samples)) {
            let length = values.len() / redraw.samples;
            let part = redraw.sample * length..(redraw.sample + 1) * length;
            values[part.clone()].copy_from_slice(&draw(&mut redraw.rng)[part]);
        }
        values
    }
}
