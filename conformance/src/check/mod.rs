//! Running one cell: prepare the model, step it from two starts, and judge what was observed.

mod checker;
mod context;
mod declaration;
mod diagnosis;
mod judge;
mod ledger;
mod monitor;
mod optional;
mod ranks;
mod recomputation;
mod reference;
mod run;
mod starts;

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::module::Module;
use burn::tensor::DType;
use gradzoo_checkpointing::{CheckpointError, block_paths, disable};
use gradzoo_lora::LoraError;
use gradzoo_ops::{Rng, params, seeded};
use gradzoo_training::TrainError;

pub use checker::Checker;
use context::Context;
use declaration::Declaration;
use ledger::Ledger;
pub use monitor::Monitor;
#[cfg(feature = "zoo")]
pub(crate) use ranks::spawn;

use crate::{Cell, CellReport, Checkpointing, Finding, Recipe, Subject, Verdict};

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

impl Checker {
    /// Runs one cell. A panic in the subject is a finding. An error means that the input was bad.
    pub fn check<S: Subject>(&self, subject: &S, cell: &Cell) -> Result<CellReport, TrainError> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.judge(subject, cell)));
        match outcome.unwrap_or_else(|payload| Err(Stop::from_panic(payload))) {
            Ok(report) => Ok(report),
            Err(Stop::Skip(reason)) => Ok(CellReport::skipped(cell, reason)),
            Err(Stop::Fail(finding)) => Ok(CellReport::stopped(cell, finding)),
            Err(Stop::Error(error)) => Err(error),
        }
    }

    fn judge<S: Subject>(&self, subject: &S, cell: &Cell) -> Result<CellReport, Stop> {
        let recipe = subject.recipe(cell.adapters).map_err(Stop::Skip)?;
        let model = self.prepare(subject, cell, &recipe, &self.rng("model"))?;
        let declaration = Declaration::resolve(&recipe, &model)?;
        let mut ledger = Ledger::new(&declaration);
        let runnable = declaration.check_leaves(&model, &mut ledger);
        let model = params::set_trainable(model, |name| runnable.contains(name));
        let is_open = |name: &str| declaration.expects(name) && !ledger.has_failed(name);
        let dtype = params::values(&model)
            .into_iter()
            .find(|(name, _)| is_open(name))
            .map(|(_, value)| value.dtype());
        if let Some(dtype) = dtype {
            let context =
                Context { checker: self, subject, cell, recipe: &recipe, declaration: &declaration, dtype };
            starts::run_both(&context, model, &mut ledger)?;
        }
        Ok(ledger.into_report(cell, &declaration))
    }

    fn prepare<S: Subject>(
        &self,
        subject: &S,
        cell: &Cell,
        recipe: &Recipe,
        rng: &Rng,
    ) -> Result<S::Model, Stop> {
        let model = disable(self.drawing(subject, rng, || {
            let model = subject.model(&self.device.clone().autodiff());
            // Lazy parameters draw when they are first read.
            params::values(&model);
            model
        }));
        let model = self.dtype.into_iter().fold(model, |model, dtype| cast(&model, dtype));
        let unreachable = recipe.exemptions.iter().filter(|exemption| exemption.verdict == Verdict::Frozen);
        let mut techniques =
            recipe.techniques.clone().freeze(unreachable.flat_map(|exemption| &exemption.patterns));
        if cell.checkpointing == Checkpointing::Block {
            if block_paths(&model).is_empty() {
                return Err(Stop::Skip("the model marks no block".to_owned()));
            }
            techniques = techniques.checkpoint_with(&recipe.blocks, self.checkpoint.clone());
        }
        Ok(techniques.apply(model, rng)?)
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

/// A copy in which every parameter and running statistic has this float type.
fn cast<M: Module>(model: &M, dtype: DType) -> M {
    params::independent_copy(model, |value| value.constant().cast(dtype).in_place_of(value))
}
