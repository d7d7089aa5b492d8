//! Running one cell: prepare the model, step it from two starts, and judge what was observed.

mod declaration;
mod judge;
mod ledger;
mod ranks;
mod recomputation;
mod reference;
mod run;
mod starts;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_checkpointing::{Checkpoint, CheckpointError, Recompute, block_paths, disable};
use gradzoo_lora::LoraError;
use gradzoo_ops::{Rng, params, seeded};
use gradzoo_training::{Collective, Optimizer, StepConfig, ThreadRank, TrainError};

use declaration::Declaration;
use ledger::Ledger;
#[cfg(feature = "zoo")]
pub(crate) use ranks::spawn;

use crate::{Cell, CellReport, Checkpointing, Finding, Recipe, Subject, Verdict};

/// Runs cells. Its setters put another part in the place of a sound one; it is never told that a part is faulty.
#[derive(Clone)]
pub struct Checker {
    device: Device,
    seed: u64,
    step: StepConfig,
    checkpoint: Arc<dyn Checkpoint>,
    connect: fn(ThreadRank) -> Box<dyn Collective>,
}

/// Why a cell ended before all of its parameters were judged.
enum Stop {
    Skip(String),
    Fail(Finding),
    Error(TrainError),
}

impl From<TrainError> for Stop {
    fn from(error: TrainError) -> Self {
        let verdict = match &error {
            TrainError::NoMatch(_)
            | TrainError::Lora(LoraError::NoMatch { .. })
            | TrainError::Checkpoint(CheckpointError::NoMatch { .. }) => Verdict::EmptySelection,
            TrainError::Collective(_) => Verdict::LostRank,
            _ => return Self::Error(error),
        };
        Self::Fail(Finding::of_cell(verdict, error))
    }
}

impl Stop {
    fn from_panic(payload: Box<dyn std::any::Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Self::Fail(Finding::of_cell(Verdict::Panic, text))
    }
}

impl Default for Checker {
    fn default() -> Self {
        Self {
            device: Device::flex(),
            seed: 0,
            step: StepConfig::new().clip_norm(1.0),
            checkpoint: Arc::new(Recompute),
            connect: |rank| Box::new(rank),
        }
    }
}

impl Checker {
    /// On the CPU, with seed 0, torch's AdamW at a learning rate of 1e-3, and the gradient norm clipped to 1.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the seed of the batches, the adapters, the priming noise and the loss.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, step: self.step.seed(seed), ..self }
    }

    /// Sets the update rule.
    pub fn optimizer(self, optimizer: impl Into<Optimizer>) -> Self {
        Self { step: self.step.optimizer(optimizer), ..self }
    }

    /// Sets the learning rate of the primed start. The other start always has 1e-3.
    pub fn learning_rate(self, learning_rate: f64) -> Self {
        Self { step: self.step.learning_rate(learning_rate), ..self }
    }

    /// Sets the checkpoint of `ckpt-block` cells.
    pub fn checkpoint(self, checkpoint: impl Checkpoint + 'static) -> Self {
        Self { checkpoint: Arc::new(checkpoint), ..self }
    }

    /// Wraps each rank's connection to the others.
    pub fn collective(self, connect: fn(ThreadRank) -> Box<dyn Collective>) -> Self {
        Self { connect, ..self }
    }

    /// Runs one cell. A panic in the subject is a finding. An error means that the input was bad.
    pub fn check<S: Subject>(&self, subject: &S, cell: &Cell) -> Result<CellReport, TrainError> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.judge(subject, cell)));
        match outcome.unwrap_or_else(|payload| Err(Stop::from_panic(payload))) {
            Ok(report) => Ok(report),
            Err(Stop::Skip(reason)) => Ok(CellReport::skipped(cell, reason)),
            Err(Stop::Fail(finding)) => Ok(CellReport::new(cell, 0, Vec::new(), vec![finding], Vec::new())),
            Err(Stop::Error(error)) => Err(error),
        }
    }

    fn judge<S: Subject>(&self, subject: &S, cell: &Cell) -> Result<CellReport, Stop> {
        let recipe = subject.recipe(cell.adapters).map_err(Stop::Skip)?;
        let model = self.prepare(subject, cell, &recipe)?;
        let declaration = Declaration::resolve(&recipe, &model)?;
        let mut ledger = Ledger::new(&declaration);
        let model = declaration.check_leaves(model, &mut ledger);
        if declaration.expected().any(|param| !ledger.has_failed(&param.name)) {
            let context = run::Context { checker: self, subject, cell, declaration: &declaration };
            starts::run_both(&context, model, recipe.random_weights, &mut ledger)?;
        }
        Ok(ledger.into_report(cell, &declaration))
    }

    fn prepare<S: Subject>(&self, subject: &S, cell: &Cell, recipe: &Recipe) -> Result<S::Model, Stop> {
        let rng = self.rng("model");
        let model = disable(self.drawing(subject, &rng, || {
            let model = subject.model(&self.device.clone().autodiff());
            // Lazy parameters draw when they are first read.
            params::values(&model);
            model
        }));
        let unreachable = recipe.exemptions.iter().filter(|exemption| exemption.verdict == Verdict::Frozen);
        let mut techniques =
            recipe.techniques.clone().freeze(unreachable.flat_map(|exemption| &exemption.patterns));
        if cell.checkpointing == Checkpointing::Block {
            if block_paths(&model).is_empty() {
                return Err(Stop::Skip("the model marks no block".to_owned()));
            }
            techniques = techniques.checkpoint_with(&recipe.blocks, self.checkpoint.clone());
        }
        Ok(techniques.apply(model, &rng)?)
    }

    fn rng(&self, purpose: &str) -> Rng {
        Rng::new(self.seed).fork(purpose)
    }

    /// Runs `work` of the subject's, with Burn's generator seeded if the subject draws from it.
    fn drawing<M: Module, S: Subject<Model = M>, T>(
        &self,
        subject: &S,
        rng: &Rng,
        work: impl FnOnce() -> T,
    ) -> T {
        if subject.draws_from_burn() {
            seeded(rng.fork("Burn").next_u64(), &self.device, work)
        } else {
            work()
        }
    }
}

impl std::fmt::Debug for Checker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Checker")
            .field("device", &self.device)
            .field("step", &self.step)
            .finish_non_exhaustive()
    }
}
