//! What the checker needs to know about a model.

use std::collections::HashSet;
use std::path::Path;

use burn::module::Module;
use burn::store::{BurnpackStore, ModuleSnapshot, ModuleStore, PathFilter};
use burn::tensor::{Device, Tensor};
use gradzoo_ops::{AnyTensor, Rng, params, stats};
use gradzoo_training::{LossError, Objective, Step, StepObserver, TrainError, Trainer};

use crate::{Adapters, BatchRequest, OwnStep, Recipe};

/// A model under test, with its loss (the [`Objective`]), its batches and its recipes.
///
/// [`Gate`](crate::Gate) makes one of three closures, which is enough for most models.
pub trait Subject: Objective<Self::Model> + Sync + Sized {
    /// The module.
    type Model: Module;

    /// The model as initialised, on `device`, which has autodiff.
    fn model(&self, device: &Device) -> Self::Model;

    /// What should train with these `adapters`, or the reason for which such cells are skipped.
    fn recipe(&self, adapters: Adapters) -> Result<Recipe, String>;

    /// One micro-batch. Equal requests must give equal batches, and other requests other data.
    fn batch(&self, request: &mut BatchRequest) -> Self::Batch;

    /// What the model returns for `batch`. It shows whether adapters have an effect, and whether samples mix.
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

    /// Whether the [output](Self::output) is the model's own, with the samples in its first dimension. The checker
    /// then sees to it that they are independent.
    fn has_output(&self) -> bool {
        false
    }

    /// The names of the loss's terms. The report says which of them reach each parameter.
    fn terms(&self) -> Vec<String> {
        Vec::new()
    }

    /// The one of the [terms](Self::terms) with this `index`. The default is the whole loss.
    #[allow(unused_variables)]
    fn term(
        &self,
        index: usize,
        model: &Self::Model,
        batch: &Self::Batch,
        rng: &mut Rng,
    ) -> Result<Tensor<1>, LossError> {
        self.loss(model, batch, rng)
    }

    /// One rank's step. Replace it to check code of your own that stands between the batches and the trainer.
    fn step(
        &self,
        trainer: &mut Trainer<Self::Model>,
        micro_batches: &[Self::Batch],
        observer: &mut dyn StepObserver,
    ) -> Result<Step, TrainError> {
        trainer.step_observed(self, micro_batches, observer)
    }

    /// A step of your own that is made of Burn's parts, to be [compared](crate::Gate::step) with the reference.
    fn own_step(&self) -> Option<&OwnStep<'_, Self::Model, Self::Batch>> {
        None
    }

    /// Saves `trained` in an empty `folder` and loads it into `fresh`, for the [resume check](crate::Checker::resume).
    ///
    /// The default goes through a file of burn-store's, by name. Replace it to check your own saving.
    fn reload(
        &self,
        trained: &Self::Model,
        fresh: Self::Model,
        folder: &Path,
    ) -> Result<Self::Model, LossError> {
        // burn-store loads a linear layer in column layout only as long as it is lazy, which `fresh` is not.
        let [trained, mut fresh] = [trained.clone(), fresh].map(params::without_layout_mappers);
        let differing = PathFilter::new().with_full_paths(differing_paths(&trained, &fresh));
        // Not safetensors, whose header burn-store parses anew for each tensor.
        let store = || BurnpackStore::from_file(folder.join("model.bpk"));
        trained.save_into(&mut store().with_filter(differing))?;
        let mut tensors: Vec<_> = store().get_all_tensors()?.values().cloned().collect();
        // Most files lack the ids, so resuming must do without them.
        for tensor in &mut tensors {
            tensor.param_id = None;
        }
        let loaded = fresh.apply(tensors, None, None, false);
        if !(loaded.errors.is_empty() && loaded.unused.is_empty()) {
            return Err(loaded.to_string().into());
        }
        Ok(fresh)
    }

    /// Carries the optimizer's state from `saved` to `resumed`, which has the [reloaded](Self::reload) model.
    ///
    /// The default uses the trainer's own file. Replace it to check your own saving.
    fn resume(
        &self,
        saved: &Trainer<Self::Model>,
        resumed: &mut Trainer<Self::Model>,
        folder: &Path,
    ) -> Result<(), LossError> {
        let state = folder.join("gradzoo-state.safetensors");
        saved.save_state(&state)?;
        Ok(resumed.load_state(&state)?)
    }
}

/// burn-store's paths of all tensors but those that `fresh` has already, as it has a pretrained base.
fn differing_paths<M: Module>(trained: &M, fresh: &M) -> Vec<String> {
    let mut same = HashSet::new();
    for ((name, trained), (_, fresh)) in params::values(trained).into_iter().zip(params::values(fresh)) {
        if stats::fingerprint(&trained) == stats::fingerprint(&fresh) {
            same.insert(name);
        }
    }
    let paths = trained.collect(None, None, false).into_iter().map(|tensor| tensor.name);
    paths.filter(|path| !same.contains(path)).collect()
}
