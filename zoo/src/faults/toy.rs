//! The training of the small network, in which any one part can be replaced.

use std::path::Path;

use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::{Device, Gradients, Tensor};
use gradzoo_conformance::{
    Adapters, BatchRequest, Cell, CellReport, Checker, Checkpointing, Monitor, Recipe, Subject,
};
use gradzoo_ops::{Precision, Rng};
use gradzoo_training::{LossError, Objective, Step, StepObserver, TrainError, Trainer};

use super::net::{Net, WIDTH};
use super::saving::{Kept, Key, through_adapter_file, through_state_file, through_weights_file};

/// The family in the ids of the small networks' cells. They are not in the matrix.
pub(crate) const TOY: &str = "toy";

/// The inputs, and whether the batch meets the recipe's condition. Such a batch skips the stem.
pub(super) type Batch = (Tensor<2>, bool);
type StepFn = fn(&Toy, &mut Trainer<Net>, &[Batch], &mut dyn StepObserver) -> Result<Step, TrainError>;

pub(crate) struct Toy {
    pub(super) cell: Cell,
    pub(super) build: fn(&Device) -> Net,
    pub(super) forward: fn(&Net, Tensor<2>) -> Tensor<2>,
    pub(super) data: fn(&mut BatchRequest) -> Tensor<2>,
    pub(super) recipe: Recipe,
    pub(super) checker: fn(Checker) -> Checker,
    pub(super) step: StepFn,
    /// Which tensors of its adapter file are saved.
    pub(super) saved: Kept,
    pub(super) state_key: Key,
    /// If it has this, it trains in a loop of Burn's own parts, which a monitor watches.
    pub(super) collect: Option<fn(Gradients, &Net) -> GradientsParams>,
}

impl Toy {
    pub(super) fn new(checkpointing: Checkpointing, adapters: Adapters, ranks: usize) -> Self {
        Self {
            cell: Cell::new(TOY, checkpointing, adapters, ranks),
            build: Net::new,
            forward: Net::forward,
            data: |request| request.normal([5, WIDTH]),
            recipe: Recipe::expecting(["*"]),
            checker: |checker| checker,
            step: |toy, trainer, batches, observer| trainer.step_observed(toy, batches, observer),
            collect: None,
            saved: |_| true,
            state_key: |param| param.name.clone(),
        }
    }

    /// A set-up with a loop or a float type of its own ignores `precision`.
    pub(crate) fn check(&self, checker: &Checker, precision: Precision) -> Result<CellReport, TrainError> {
        let checker = (self.checker)(checker.clone());
        match self.collect {
            Some(collect) => Ok(self.watch(collect, &checker.first_device()?).with_axes(self.cell.axes())),
            None if checker.cast_dtype().is_some() => checker.check(self, &self.cell),
            None => checker.check(self, &self.cell.clone().in_precision(precision)),
        }
    }

    fn watch(&self, collect: fn(Gradients, &Net) -> GradientsParams, device: &Device) -> CellReport {
        const LEARNING_RATE: f64 = 1e-3;
        let (device, mut rng) = (device.clone().autodiff(), Rng::new(0));
        gradzoo_ops::seeded(0, &device, || {
            let (mut net, mut optimizer) = ((self.build)(&device), AdamWConfig::new().init());
            let mut monitor = Monitor::new(self.recipe.clone());
            loop {
                let gradients = self
                    .error(&net, &(rng.normal(&[5, WIDTH], 1.0, &device).into_ranked(), false))
                    .backward();
                monitor.after_backward(&net, &gradients);
                let gradients = collect(gradients, &net);
                net = optimizer.step(LEARNING_RATE, net, gradients);
                if let Some(report) = monitor.after_update(&net, LEARNING_RATE) {
                    return report.cells()[0].clone();
                }
            }
        })
    }

    pub(super) fn error(&self, net: &Net, (x, skips_stem): &Batch) -> Tensor<1> {
        let output = if *skips_stem { net.after_stem(x.clone()) } else { (self.forward)(net, x.clone()) };
        (output - x.clone().sin()).square().mean()
    }
}

impl Objective<Net> for Toy {
    type Batch = Batch;

    fn loss(&self, net: &Net, batch: &Batch, _: &mut Rng) -> Result<Tensor<1>, LossError> {
        Ok(self.error(net, batch))
    }
}

impl Subject for Toy {
    type Model = Net;

    fn model(&self, device: &Device) -> Net {
        (self.build)(device)
    }

    fn recipe(&self, _: Adapters) -> Result<Recipe, String> {
        Ok(self.recipe.clone())
    }

    fn batch(&self, request: &mut BatchRequest) -> Batch {
        ((self.data)(request), request.condition().is_some())
    }

    fn step(
        &self,
        trainer: &mut Trainer<Net>,
        batches: &[Batch],
        observer: &mut dyn StepObserver,
    ) -> Result<Step, TrainError> {
        (self.step)(self, trainer, batches, observer)
    }

    fn reload(&self, trained: &Net, fresh: Net, folder: &Path) -> Result<Net, LossError> {
        if gradzoo_lora::adapter_names(trained).is_empty() {
            through_weights_file(trained, fresh, folder)
        } else {
            through_adapter_file(trained, folder, self.saved)
        }
    }

    fn resume(
        &self,
        saved: &Trainer<Net>,
        resumed: &mut Trainer<Net>,
        folder: &Path,
    ) -> Result<(), LossError> {
        through_state_file(saved, resumed, folder, self.state_key)
    }
}
