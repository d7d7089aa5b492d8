//! Running one cell: prepare the model, step it from two starts, and judge what was observed.

mod checker;
mod context;
mod declaration;
mod diagnosis;
mod judge;
mod ledger;
mod link;
mod monitor;
mod optional;
mod ranks;
mod recomputation;
mod reference;
mod run;
mod starts;
mod team;
mod tolerances;

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::module::Module;
use burn::tensor::DType;
use gradzoo_checkpointing::{CheckpointError, block_paths, disable};
use gradzoo_lora::LoraError;
use gradzoo_ops::{Precision, Rng, devices, params, seeded};
use gradzoo_training::TrainError;

pub use checker::Checker;
use context::Context;
use declaration::Declaration;
use ledger::Ledger;
use link::Link;
pub use monitor::Monitor;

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
    /// The ranks' results, or why they stopped. Those that only lost another are not the cause.
    fn first_cause<T>(results: Vec<Result<T, Self>>) -> Result<Vec<T>, Self> {
        let is_echo = |result: &Result<T, Self>| matches!(result, Err(Self::Fail(lost)) if lost.kind() == Verdict::LostRank);
        let (echoes, others): (Vec<_>, Vec<_>) = results.into_iter().partition(is_echo);
        others.into_iter().chain(echoes).collect()
    }

    fn from_panic(payload: Box<dyn std::any::Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Self::Fail(Finding::of_cell(Verdict::Panic, text))
    }
}

impl Checker {
    /// Runs one cell. A panic in the subject is a finding. An error means that the input was bad.
    pub fn check<S: Subject>(&self, subject: &S, cell: &Cell) -> Result<CellReport, TrainError> {
        let checker = self.on_devices()?;
        if let Some(dtype) = self.dtype.filter(|_| cell.precision != Precision::F32) {
            return Err(TrainError::setting("the float type", "none beside mixed precision", dtype.name()));
        }
        let link = Link::open(&checker, cell)?;
        let outcome = catch_unwind(AssertUnwindSafe(|| checker.judge(subject, cell, link.as_ref())));
        let outcome = outcome.unwrap_or_else(|payload| Err(Stop::from_panic(payload)));
        let report = |outcome| match outcome {
            Ok(report) => Ok(checker.with_settings(report, cell)),
            Err(Stop::Skip(reason)) => Ok(CellReport::skipped(cell, reason)),
            Err(Stop::Fail(finding)) => Ok(checker.with_settings(CellReport::stopped(cell, finding), cell)),
            Err(Stop::Error(error)) => Err(error),
        };
        match link {
            Some(link) => link.conclude(outcome, report),
            None => report(outcome),
        }
    }

    fn with_settings(&self, mut report: CellReport, cell: &Cell) -> CellReport {
        let used = self.devices.iter().take(cell.ranks).map(devices::describe);
        report.device = Some(Vec::from_iter(used).join(", "));
        let name = self.transport.name();
        report.transport = (cell.ranks > 1 || name != "threads").then(|| name.to_owned());
        report
    }

    /// Why the cell cannot run on these devices and this transport, if it cannot.
    fn obstacle_to(&self, cell: &Cell) -> Option<String> {
        let dtype = self.dtype.unwrap_or(cell.precision.dtype());
        if !self.device().supports_dtype(dtype) {
            Some(format!("{} has no {} arithmetic", devices::describe(self.device()), dtype.name()))
        } else if self.transport.name() == "nccl" && cell.ranks > self.devices.len() {
            Some(format!("NCCL needs a card for each of the {} ranks", cell.ranks))
        } else if let Some(processes) = self.transport.processes().filter(|&count| count != cell.ranks) {
            Some(format!("the MPI job has {processes} processes"))
        } else {
            self.obstacle.clone()
        }
    }

    fn judge<S: Subject>(&self, subject: &S, cell: &Cell, link: Option<&Link>) -> Result<CellReport, Stop> {
        if let Some(obstacle) = self.obstacle_to(cell) {
            return Err(Stop::Skip(obstacle));
        }
        let recipe = subject.recipe(cell.adapters).map_err(Stop::Skip)?;
        let model = self.prepare(subject, cell, &recipe, &self.rng("model"))?;
        let declaration = Declaration::resolve(&recipe, &model)?;
        let mut ledger = Ledger::new(&declaration);
        let runnable = declaration.check_leaves(&model, &mut ledger);
        let model = params::set_trainable(model, |name| runnable.contains(name));
        let mixed = Some(cell.precision.dtype()).filter(|&dtype| dtype != DType::F32);
        // The trainer would do the same. This way the frozen weights are hashed as it should store them.
        let model = mixed.into_iter().fold(model, |model, half| {
            params::independent_copy(&model, |value| {
                value.constant().cast(if value.is_trainable() { DType::F32 } else { half }).in_place_of(value)
            })
        });
        let is_open = |name: &str| declaration.expects(name) && !ledger.has_failed(name);
        let dtype = params::values(&model)
            .into_iter()
            .find(|(name, _)| is_open(name))
            .map(|(_, value)| mixed.unwrap_or(value.dtype()));
        if let Some(dtype) = dtype {
            let context = Context {
                checker: self,
                subject,
                cell,
                recipe: &recipe,
                declaration: &declaration,
                dtype,
                link,
            };
            if let Some(link) = link.filter(|link| !link.leads()) {
                return Err(team::follow(&context, link, &model));
            }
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
            let model = subject.model(&self.device().clone().autodiff());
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
            seeded(rng.fork("Burn").next_u64(), self.device(), work)
        } else {
            work()
        }
    }
}

/// A copy in which every parameter and running statistic has this float type.
fn cast<M: Module>(model: &M, dtype: DType) -> M {
    params::independent_copy(model, |value| value.constant().cast(dtype).in_place_of(value))
}
