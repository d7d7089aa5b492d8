//! What the checker needs to know about a model.

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use gradzoo_ops::{AnyTensor, Rng};
use gradzoo_training::{LossError, Objective};

use crate::{Adapters, Recipe};

/// A model under test, with its loss (the [`Objective`]), its batches and its recipes.
pub trait Subject: Objective<Self::Model> + Sync {
    /// The module.
    type Model: Module;

    /// The model as initialised, on `device`, which has autodiff.
    fn model(&self, device: &Device) -> Self::Model;

    /// What should train with these `adapters`, or the reason for which such cells are skipped.
    fn recipe(&self, adapters: Adapters) -> Result<Recipe, String>;

    /// One micro-batch. Equal requests must give equal batches, and other requests other data.
    fn batch(&self, request: &mut BatchRequest) -> Self::Batch;

    /// What the model returns for `batch`. It shows whether adapters have an effect.
    ///
    /// The default is the loss, in which a very weak adapter can round away.
    fn output(
        &self,
        model: &Self::Model,
        batch: &Self::Batch,
        rng: &mut Rng,
    ) -> Result<AnyTensor, LossError> {
        self.loss(model, batch, rng).map(AnyTensor::from)
    }
}

/// The randomness, device and kind of one micro-batch.
#[derive(Debug)]
pub struct BatchRequest {
    pub(crate) rng: Rng,
    pub(crate) device: Device,
    pub(crate) condition: Option<String>,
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

    /// The [condition](Recipe::conditional) that the batch must meet, if it is not to be an ordinary one.
    pub fn condition(&self) -> Option<&str> {
        self.condition.as_deref()
    }

    /// Draws a tensor from the standard normal distribution.
    pub fn normal<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        self.rng.normal(&shape, 1.0, &self.device).into_ranked()
    }
}
