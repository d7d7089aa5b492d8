//! Running the ranks as threads, and what each of them saw.

use std::collections::HashMap;
use std::thread::{Scope, ScopedJoinHandle};

use burn::tensor::{GradientCheckpointingStrategy, Tensor};
use gradzoo_ops::{params, stats};
use gradzoo_training::{Gradients, StepObserver, TrainError, Trainer};

use super::Stop;
use crate::{Subject, Verdict};

/// Starts a thread with a large stack: Burn walks its graph by recursion, and a full-size one is deep.
pub(crate) fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: String,
    work: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    let thread = std::thread::Builder::new().name(name).stack_size(64 << 20);
    thread.spawn_scoped(scope, work).expect("the system allows another thread")
}

/// Runs `work` on a thread for each of `ranks`. A rank that ends early drops its connection, which ends the rest.
pub(super) fn on_each_rank<R: Send, T: Send>(
    ranks: Vec<R>,
    work: impl Fn(usize, R) -> Result<T, TrainError> + Sync,
) -> Result<Vec<T>, Stop> {
    let work = &work;
    let results: Vec<Result<T, Stop>> = std::thread::scope(|scope| {
        let start = |(index, rank)| spawn(scope, format!("rank {index}"), move || work(index, rank));
        let threads: Vec<_> = ranks.into_iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| Ok(thread.join().map_err(Stop::from_panic)??)).collect()
    });
    // The ranks that only lost another are not the cause.
    let is_echo = |result: &Result<T, Stop>| matches!(result, Err(Stop::Fail(lost)) if lost.kind() == Verdict::LostRank);
    let (echoes, others): (Vec<_>, Vec<_>) = results.into_iter().partition(is_echo);
    others.into_iter().chain(echoes).collect()
}

/// One rank's view of one step.
#[derive(Default)]
pub(super) struct RankView {
    /// Whether some micro-batch's loss had no graph at all.
    pub(super) loss_without_graph: bool,
    /// Whether some micro-batch's loss lacked Burn's checkpointing strategy.
    pub(super) loss_without_strategy: bool,
    pub(super) local: HashMap<String, Local>,
    pub(super) loss: f64,
    pub(super) averaged: Gradients,
    /// False if the step refused its gradients.
    pub(super) applied: bool,
    /// Fingerprints of the trainable parameters after the step.
    pub(super) weights: HashMap<String, u128>,
}

/// A gradient before reduction.
#[derive(PartialEq)]
pub(super) struct Local {
    pub(super) norm: f64,
    fingerprint: u128,
}

impl RankView {
    pub(super) fn of_step<S: Subject>(
        trainer: &mut Trainer<S::Model>,
        subject: &S,
        batches: &[S::Batch],
    ) -> Result<Self, TrainError> {
        let mut view = Self::default();
        view.applied = match subject.step(trainer, batches, &mut view) {
            Ok(_) => true,
            Err(TrainError::NoGradients | TrainError::NonFinite(_)) => false,
            Err(error) => return Err(error),
        };
        let trainable = params::values(trainer.model()).into_iter().filter(|(_, value)| value.is_trainable());
        view.weights = trainable.map(|(name, value)| (name, stats::fingerprint(&value))).collect();
        Ok(view)
    }
}

impl StepObserver for RankView {
    fn loss(&mut self, loss: &Tensor<1>) {
        self.loss_without_graph |= !loss.is_tracked();
        self.loss_without_strategy |=
            loss.gradient_checkpointing_strategy() != Some(GradientCheckpointingStrategy::Balanced);
    }

    fn local_gradients(&mut self, gradients: &Gradients) {
        let summary =
            |gradient| Local { norm: stats::norm(gradient), fingerprint: stats::fingerprint(gradient) };
        self.local = gradients.iter().map(|(name, gradient)| (name.to_owned(), summary(gradient))).collect();
    }

    fn averaged(&mut self, loss: f64, gradients: &Gradients) {
        (self.loss, self.averaged) = (loss, gradients.clone());
    }
}
