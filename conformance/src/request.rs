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
    /// The first dimension of the first draw.
    pub(crate) first_rows: Option<usize>,
}

/// Gives one part of a batch other data, and leaves the rest as it would have been.
#[derive(Debug)]
pub(crate) struct Redraw {
    pub(crate) part: Part,
    pub(crate) rng: Rng,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Part {
    /// One of the samples, which share the first dimension.
    Sample { sample: usize, samples: usize },
    /// All from a position on, along an axis on which the output has this length.
    From { axis: usize, position: usize, length: usize },
}

impl Part {
    /// Whether it has the element with this row-major index, in an input of this shape.
    fn contains(self, shape: &[usize], at: usize) -> bool {
        match self {
            Self::Sample { sample, samples } => {
                shape[0].is_multiple_of(samples) && at / (shape.iter().product::<usize>() / samples) == sample
            }
            // Tokens are often drawn with one more, which is the last target.
            Self::From { axis, position, length } => shape.get(axis).is_some_and(|&size| {
                let index = at / shape[axis + 1..].iter().product::<usize>() % size;
                (size == length || size == length + 1) && index >= position
            }),
        }
    }
}

impl BatchRequest {
    /// A request for an ordinary batch, to draw one outside a gate.
    pub fn new(rng: Rng, device: Device, dtype: DType) -> Self {
        Self { rng, device, dtype, condition: None, redraw: None, first_rows: None }
    }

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
        let values = self.draw_shaped(&shape, |rng| (0..count).map(|_| rng.below(end) as i64).collect());
        Tensor::from_data(TensorData::new(values, shape), &self.device)
    }

    /// Like [`normal`](Self::normal), for a shape whose rank, 1 or more, is known only at run time.
    pub fn normal_of_any_rank(&mut self, shape: &[usize]) -> AnyTensor {
        let values = self.draw_shaped(shape, |rng| {
            rng.normal(shape, 1.0, &Device::flex()).to_data().iter::<f32>().collect()
        });
        AnyTensor::from_data(TensorData::new(values, shape.to_vec()), &self.device).cast(self.dtype)
    }

    /// Draws data of your own, in a way that lets the checker give [one sample](crate::Checker::independent_samples)
    /// other data.
    ///
    /// Every call of `draw` must return `rows` rows of one fixed length, which hold the samples in order.
    pub fn draw<T: Copy>(&mut self, rows: usize, draw: impl Fn(&mut Rng) -> Vec<T>) -> Vec<T> {
        let values = draw(&mut self.rng);
        self.with_redrawn_part(&[rows, values.len() / rows.max(1)], values, draw)
    }

    fn draw_shaped<T: Copy>(&mut self, shape: &[usize], draw: impl Fn(&mut Rng) -> Vec<T>) -> Vec<T> {
        let values = draw(&mut self.rng);
        self.with_redrawn_part(shape, values, draw)
    }

    fn with_redrawn_part<T: Copy>(
        &mut self,
        shape: &[usize],
        mut values: Vec<T>,
        draw: impl Fn(&mut Rng) -> Vec<T>,
    ) -> Vec<T> {
        self.first_rows.get_or_insert(shape[0]);
        if let Some(Redraw { part, rng }) = &mut self.redraw {
            for (at, (value, other)) in values.iter_mut().zip(draw(rng)).enumerate() {
                if part.contains(shape, at) {
                    *value = other;
                }
            }
        }
        values
    }
}
