//! The monitor on `burn-train`'s Learner.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor};
use burn::optim::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::optim::{GradientsParams, ModuleOptimizer, MultiGradientsParams};
use burn::tensor::Device;
use burn_train::{
    InferenceStep, Interrupter, Learner, LearnerModel, LearningResult, SupervisedTraining, TrainOutput,
    TrainStep,
};
use gradzoo_ops::{AnyTensor, params};

use super::Monitor;
use crate::{Report, Status};

/// A model under a [monitor](Monitor::launch). Its parameters have the names that they have in the model itself, so a
/// checkpoint of the one loads into the other.
#[derive(Clone)]
pub struct Monitored<M> {
    model: M,
    shared: Arc<Mutex<Shared>>,
}

struct Shared {
    /// Absent once the run has ended.
    monitor: Option<Monitor>,
    report: Option<Report>,
    interrupter: Interrupter,
    /// With DDP each rank optimizes a replica on a thread of its own, and one of them is followed.
    followed: Option<ThreadId>,
}

/// A run of the Learner that had a finding, or did not show that anything trains. It displays as the report.
#[non_exhaustive]
pub struct NotTraining<M> {
    /// What the monitor found.
    pub report: Report,
    /// What the Learner returned, with the model as it was when the run stopped.
    pub result: LearningResult<M>,
}

impl Monitor {
    /// Runs `training.launch(Learner::new(model, optimizer, scheduler))` under this monitor, which stops it on a finding.
    ///
    /// It needs the cargo feature `learner`. `examples/learner` is a whole program.
    pub fn launch<M: LearnerModel>(
        self,
        training: SupervisedTraining<Monitored<M>>,
        model: M,
        optimizer: ModuleOptimizer,
        scheduler: impl Into<ModuleLrScheduler>,
    ) -> Result<LearningResult<M>, Box<NotTraining<M>>> {
        let shared =
            Shared { monitor: Some(self), report: None, interrupter: training.interrupter(), followed: None };
        let monitored = Monitored { model, shared: Arc::new(Mutex::new(shared)) };
        let LearningResult { model: monitored, renderer, interrupted, error } =
            training.launch(Learner::new(monitored, optimizer, scheduler));

        let mut shared = monitored.shared();
        let last = shared.monitor.take().and_then(|monitor| monitor.finish(&monitored.model));
        let report = last.or(shared.report.take());
        drop(shared);
        let result = LearningResult { model: monitored.model, renderer, interrupted, error };
        match report {
            Some(report) if report.status() != Status::Pass => Err(Box::new(NotTraining { report, result })),
            _ => Ok(result),
        }
    }
}

impl<M: Module> Monitored<M> {
    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with(self, change: impl FnOnce(M) -> M) -> Self {
        Self { model: change(self.model), shared: self.shared }
    }

    /// Shows the monitor the sum of `parts`, which has one part for each device.
    fn before_update(&self, parts: &[&GradientsParams]) {
        let (mut shared, this) = (self.shared(), thread::current().id());
        if *shared.followed.get_or_insert(this) != this {
            return;
        }
        let Some(monitor) = &mut shared.monitor else { return };
        let ids = std::cell::LazyCell::new(|| {
            params::layout(&self.model)
                .into_iter()
                .map(|param| (param.name, param.id))
                .collect::<HashMap<_, _>>()
        });
        monitor.see(&self.model, &|name, weight| {
            let (id, device) = (*ids.get(name)?, weight.device().without_autodiff());
            let own = parts.iter().filter_map(|part| AnyTensor::registered(part, id, weight.shape().len()));
            own.map(|own| own.constant_on(&device)).reduce(|sum, own| sum + own)
        });
    }

    fn after_update(self, rates: &ModuleLearningRate) -> Self {
        let mut shared = self.shared();
        if shared.followed == Some(thread::current().id())
            && let Some(monitor) = &mut shared.monitor
            && let Some(report) = monitor.after_update(&self.model, learning_rate(rates, &self.model))
        {
            if report.status() == Status::Fail {
                shared.interrupter.stop(Some("the monitor has found parameters that are not training"));
            }
            shared.report = Some(report);
        }
        drop(shared);
        self
    }
}

/// That of the base schedule, or if that is zero the highest of any group.
fn learning_rate<M: Module>(rates: &ModuleLearningRate, model: &M) -> f64 {
    if rates.base() != 0.0 {
        return rates.base();
    }
    params::layout(model)
        .iter()
        .map(|param| rates.lr_from_param(param.id, Some(&param.name)))
        .fold(0.0, f64::max)
}

impl<M: LearnerModel> TrainStep for Monitored<M> {
    type Input = <M as TrainStep>::Input;
    type Output = <M as TrainStep>::Output;

    fn step(&self, item: Self::Input) -> TrainOutput<Self::Output> {
        TrainStep::step(&self.model, item)
    }

    fn optimize(
        self,
        optimizer: &mut ModuleOptimizer,
        rates: ModuleLearningRate,
        gradients: GradientsParams,
    ) -> Self {
        self.before_update(&[&gradients]);
        self.with(|model| model.optimize(optimizer, rates.clone(), gradients)).after_update(&rates)
    }

    fn optimize_multi(
        self,
        optimizer: &mut ModuleOptimizer,
        rates: ModuleLearningRate,
        gradients: MultiGradientsParams,
    ) -> Self {
        self.before_update(&Vec::from_iter(gradients.grads.iter().map(|(part, _)| part)));
        self.with(|model| model.optimize_multi(optimizer, rates.clone(), gradients)).after_update(&rates)
    }
}

impl<M: InferenceStep> InferenceStep for Monitored<M> {
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, item: Self::Input) -> Self::Output {
        self.model.step(item)
    }
}

impl<M: Module> Module for Monitored<M> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.model.visit(visitor);
    }

    fn map<P: ModuleMapper>(self, mapper: &mut P) -> Self {
        self.with(|model| model.map(mapper))
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.model.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.with(|model| model.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.with(|model| model.to_device(device))
    }

    fn train(self) -> Self {
        self.with(M::train)
    }

    fn valid(&self) -> Self {
        Self { model: self.model.valid(), shared: self.shared.clone() }
    }

    fn materialize(self) -> Self {
        self.with(M::materialize)
    }
}

impl<M: fmt::Debug> fmt::Debug for Monitored<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.model.fmt(f)
    }
}

impl<M: fmt::Display> fmt::Display for Monitored<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.model.fmt(f)
    }
}

impl<M> fmt::Display for NotTraining<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.report.fmt(f)
    }
}

/// The report too, since that is what `unwrap` and a `main` that fails print.
impl<M> fmt::Debug for NotTraining<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{self}")
    }
}

impl<M> std::error::Error for NotTraining<M> {}
