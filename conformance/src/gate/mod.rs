//! The gate: it runs a cell on a subject, and shows the judge what it observes.

mod adapters;
mod attempts;
mod cancelling;
mod checker;
mod closures;
mod context;
mod diagnosis;
mod differences;
mod generator;
mod independence;
mod known;
mod link;
mod own_step;
mod panics;
mod pass;
mod random_layers;
mod ranks;
mod recomputation;
mod reference;
mod rehearsal;
mod replicas;
mod resume;
mod run;
mod search;
mod shared;
mod starts;
mod stop;
mod terms;
mod unlisted;
mod watchdog;
mod weights;

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::tensor::DType;
use gradzoo_ops::{Precision, devices, params};
use gradzoo_training::TrainError;
use gradzoo_verdicts::{CellReport, Judge};

pub use checker::Checker;
pub use closures::Gate;
use context::{Context, Trace};
use link::Link;
use stop::Stop;
use watchdog::Watchdog;

use crate::tensors::Leaves;
use crate::{Cell, Subject, roles};

impl Checker {
    /// Runs one cell. A panic in the subject is a finding. An error means that the input was bad.
    ///
    /// A thread cannot be stopped from outside. So if the subject hangs for 10 seconds longer than the
    /// [transport's timeout](Self::transport), this prints the failed cell and ends the process with status 1.
    pub fn check<S: Subject>(&self, subject: &S, cell: &Cell) -> Result<CellReport, TrainError> {
        let checker = self.on_devices()?;
        if let Some(dtype) = self.dtype.filter(|_| cell.precision != Precision::F32) {
            return Err(TrainError::setting("the float type", "none beside mixed precision", dtype.name()));
        }
        let link = Link::open(&checker, cell)?;
        let outcome = Watchdog::guard(cell, checker.transport.timeout(), |watchdog| {
            catch_unwind(AssertUnwindSafe(|| checker.observe(subject, cell, link.as_ref(), watchdog)))
        });
        let outcome = outcome.unwrap_or_else(|payload| Err(Stop::from_panic(payload)));
        let report = |outcome| {
            let report = match outcome {
                Ok(report) => checker.with_engine(report, cell),
                Err(Stop::Skip(reason)) => CellReport::skipped(cell, reason),
                Err(Stop::GiveUp(reason)) => CellReport::inconclusive(cell, reason),
                Err(Stop::Fail(finding)) => checker.with_engine(CellReport::stopped(cell, finding), cell),
                Err(Stop::Error(error)) => return Err(error),
            };
            Ok(report.with_axes(cell.axes()))
        };
        match link {
            Some(link) => link.conclude(outcome, report),
            None => report(outcome),
        }
    }

    fn with_engine(&self, report: CellReport, cell: &Cell) -> CellReport {
        let used: Vec<_> = self.devices.iter().take(cell.ranks).map(devices::describe).collect();
        let name = self.transport.name();
        report.with_engine(used.join(", "), (cell.ranks > 1 || name != "threads").then(|| name.to_owned()))
    }

    /// Why the cell cannot run on these devices and this transport, if it cannot.
    fn obstacle_to(&self, cell: &Cell) -> Option<String> {
        let dtype = self.dtype.unwrap_or(cell.precision.dtype());
        if !self.device().supports_dtype(dtype) {
            return Some(format!("{} has no {} arithmetic", devices::describe(self.device()), dtype.name()));
        }
        if self.transport.name() == "nccl" && cell.ranks > self.devices.len() {
            return Some(format!("NCCL needs a card for each of the {} ranks", cell.ranks));
        }
        let processes = self.transport.processes().filter(|&count| count != cell.ranks)?;
        Some(format!("the MPI job has {processes} processes"))
    }

    fn observe<S: Subject>(
        &self,
        subject: &S,
        cell: &Cell,
        link: Option<&Link>,
        watchdog: &Watchdog,
    ) -> Result<CellReport, Stop> {
        if let Some(obstacle) = self.obstacle_to(cell) {
            return Err(Stop::Skip(obstacle));
        }
        let recipe = subject.recipe(cell.adapters).map_err(Stop::Skip)?;
        if let Some(shortage) = &self.shortage {
            return Err(Stop::GiveUp(shortage.clone()));
        }
        let model = self.prepare(subject, cell, &recipe, &self.rng("model"))?;
        let scope = recipe.declaration.resolve(roles::inventory(&model))?;
        let (mut judge, leaves) = (Judge::new(scope.clone()), Leaves::of(&model));
        leaves.show(&model, &mut judge);

        let mut model = params::set_trainable(model, |name| leaves.can_train(name));
        let mixed = Some(cell.precision.dtype()).filter(|&dtype| dtype != DType::F32);
        if let Some(half) = mixed {
            // The trainer would do the same. This way the frozen weights are hashed as it should store them.
            model = params::independent_copy(&model, |value| {
                value.constant().cast(if value.is_trainable() { DType::F32 } else { half }).in_place_of(value)
            });
        }
        let first = params::values(&model)
            .into_iter()
            .find(|(name, _)| scope.expects(name) && leaves.can_train(name));
        // A NaN would spread to every gradient, and hide where it came from.
        let has_nan =
            judge.failures().iter().any(|(_, failure)| failure.verdict == crate::Verdict::NonFinite);
        let Some((_, first)) = first.filter(|_| !has_nan) else {
            return Ok(judge.report(cell));
        };
        let context = Context {
            checker: self,
            subject,
            cell,
            recipe: &recipe,
            scope: &scope,
            dtype: mixed.unwrap_or(first.dtype()),
            seed: self.seed,
            has_random_layers: true,
            link,
            watchdog,
            trace: &Trace::default(),
        };
        match link {
            Some(link) if !link.leads() => Err(replicas::follow(context, link, &model)),
            _ => attempts::run(context, model, judge),
        }
    }
}
