//! What a step minimises, and who may watch it.

use burn::tensor::{Device, Tensor};
use gradzoo_ops::{AnyTensor, Rng, seeded};

use crate::error::require;
use crate::{Gradients, LossError, TrainError};

/// The loss of a model `M` on a micro-batch.
pub trait Objective<M> {
    /// One micro-batch.
    type Batch;

    /// The mean loss over `batch`, as a tensor of one element. Noise and the like come from `rng`.
    fn loss(&self, model: &M, batch: &Self::Batch, rng: &mut Rng) -> Result<Tensor<1>, LossError>;

    /// The weight of `batch` in the step's mean. Return its number of samples if batches differ in size.
    fn weight(&self, _batch: &Self::Batch) -> f64 {
        1.0
    }

    /// Whether the loss may draw from Burn's process-wide generator, as `Dropout` does.
    ///
    /// If so it runs in a [seeded region](seeded), and ranks that are threads take turns in the forward pass.
    fn draws_from_burn(&self) -> bool {
        true
    }
}

/// Computes one micro-batch's loss as a step does, with all of its randomness taken from `rng`.
pub fn evaluate<M, O: Objective<M>>(
    objective: &O,
    model: &M,
    batch: &O::Batch,
    mut rng: Rng,
    device: &Device,
) -> Result<Tensor<1>, TrainError> {
    let seed = rng.fork("Burn's generator").next_u64();
    let mut loss = || objective.loss(model, batch, &mut rng);
    let loss = if objective.draws_from_burn() { seeded(seed, device, loss) } else { loss() };
    let loss = loss.map_err(TrainError::Loss)?;
    require(loss.dims() == [1], "the shape of the loss", "[1]", loss.dims())?;
    Ok(loss)
}

/// Sees the stages of one rank's step, and changes nothing.
#[allow(unused_variables)]
pub trait StepObserver {
    /// A micro-batch's loss, before its backward pass.
    fn loss(&mut self, loss: &Tensor<1>) {}

    /// This rank's share of the step's gradients, before the ranks add theirs up.
    fn local_gradients(&mut self, gradients: &Gradients) {}

    /// The loss and the gradients averaged over all ranks, before clipping.
    fn averaged(&mut self, loss: f64, gradients: &Gradients) {}

    /// A weight `before` and `after` its update.
    fn updated(&mut self, name: &str, before: &AnyTensor, after: &AnyTensor) {}
}

impl StepObserver for () {}
