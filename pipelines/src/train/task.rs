//! What the steps of a fine-tune need to know of its kind of model.

use std::ops::Range;
use std::path::Path;

use burn::tensor::Device;
use gradzoo_conformance::Recipe;
use gradzoo_families::Family;
use gradzoo_training::Objective;

use super::validation::{Gallery, Validation};
use crate::PipelineError;

pub(super) type ModelOf<T> = <<T as Task>::Family as Family>::Model;
pub(super) type BatchOf<T> = <<T as Task>::Family as Objective<ModelOf<T>>>::Batch;

/// The monitor's own patience.
const USUAL_PATIENCE: usize = 8;

/// A family, its data, and what surrounds its model. All ranks share it.
pub(super) trait Task: Sync {
    type Family: Family;

    fn family(&self) -> &Self::Family;

    /// A rank's micro-batches in one round. A step has as many rounds as it accumulates.
    fn of_round(
        &self,
        round: usize,
        rank: usize,
        device: &Device,
    ) -> Result<Vec<BatchOf<Self>>, PipelineError>;

    /// What the loss of this `batch` has been multiplied by.
    fn loss_factor(_batch: &BatchOf<Self>) -> f64 {
        1.0
    }

    /// The chance that a whole step gives some parameter no gradient, since what reaches it is dropped.
    fn chance_of_an_idle_step(&self) -> f64;

    /// The recipe that the monitor takes in the place of the run's, if these `steps` are too few to show all of that.
    fn recipe_for(&self, _steps: Range<u64>) -> Option<&Recipe> {
        None
    }

    /// The plain loss of each fixed sample at each level of noise. It calls `beat` after each forward pass.
    fn validation_losses(
        &self,
        validation: &Validation,
        model: &ModelOf<Self>,
        device: &Device,
        beat: &mut dyn FnMut(),
    ) -> Result<Vec<f64>, PipelineError>;

    /// Fills the `gallery` with samples, until that is interrupted.
    fn draw(
        &self,
        validation: &Validation,
        model: ModelOf<Self>,
        device: &Device,
        gallery: &mut Gallery<'_>,
    ) -> Result<(), PipelineError>;

    /// Writes a `model` without adapters, and all that sampling needs beside it.
    fn save_whole(&self, model: ModelOf<Self>, folder: &Path) -> Result<(), PipelineError>;

    /// Writes the run's new token, if it has one.
    fn save_token(&self, _model: &ModelOf<Self>, _folder: &Path) -> Result<(), PipelineError> {
        Ok(())
    }

    /// The steps that a parameter may have to wait for a gradient. The chance of a longer wait is below one in a billion.
    fn patience(&self) -> usize {
        USUAL_PATIENCE + (1e-9f64.ln() / self.chance_of_an_idle_step().ln()).ceil() as usize
    }
}
