//! Running the ranks as threads, and what each of them saw.

use std::cell::RefCell;
use std::collections::HashMap;

use burn::tensor::{GradientCheckpointingStrategy, Tensor};
use gradzoo_ops::devices::Queue;
use gradzoo_ops::{params, stats};
use gradzoo_training::threads::on_threads;
use gradzoo_training::{Gradients, StepObserver, TrainError, Trainer};
use gradzoo_verdicts::observation::RankObservation;
use serde::{Deserialize, Serialize};

use super::Stop;
use super::link::bits;
use crate::{Cell, Checkpointing, Subject};

thread_local! {
    /// For each rank that this thread starts. The first is its own, which is idle meanwhile.
    static QUEUES: RefCell<Vec<Queue>> = RefCell::new(vec![Queue::current()]);
}

/// Runs `work` on a thread for each of `ranks`. A rank that ends early drops its connection, which ends the rest.
pub(super) fn on_each_rank<R: Send, T: Send>(
    ranks: Vec<R>,
    work: impl Fn(R) -> Result<T, TrainError> + Sync,
) -> Result<Vec<T>, Stop> {
    let queues = QUEUES.with_borrow_mut(|queues| {
        queues.resize_with(queues.len().max(ranks.len()), Queue::unused);
        queues.clone()
    });
    let ended = on_threads("rank", ranks.into_iter().zip(queues), |(rank, queue)| queue.run(|| work(rank)));
    Stop::first_cause(ended.into_iter().map(|ended| Ok(ended.map_err(Stop::from_panic)??)).collect())
}

/// One rank's view of one step.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct RankView {
    /// Whether some micro-batch's loss had no graph at all.
    pub(super) loss_without_graph: bool,
    /// Whether some micro-batch's loss lacked Burn's checkpointing strategy.
    pub(super) loss_without_strategy: bool,
    pub(super) local: HashMap<String, Local>,
    #[serde(with = "bits")]
    pub(super) loss: f64,
    /// They stay in the rank's own process.
    #[serde(skip)]
    pub(super) averaged: Gradients,
    pub(super) averaged_fingerprints: HashMap<String, u128>,
    #[serde(with = "bits")]
    pub(super) loss_scale: f64,
    /// In the whole run so far.
    pub(super) skipped_steps: u64,
    /// False if the step refused its gradients.
    pub(super) applied: bool,
    /// Fingerprints of the trainable parameters after the step.
    pub(super) weights: HashMap<String, u128>,
}

/// A gradient before reduction.
#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Local {
    #[serde(with = "bits")]
    pub(super) norm: f64,
    fingerprint: u128,
}

impl RankView {
    /// A step that is skipped is taken again, at the lower loss scale.
    pub(super) fn of_step<S: Subject>(
        trainer: &mut Trainer<S::Model>,
        subject: &S,
        batches: &[S::Batch],
    ) -> Result<Self, TrainError> {
        let mut view = Self::default();
        view.applied = loop {
            view.loss_scale = trainer.loss_scale();
            match subject.step(trainer, batches, &mut view) {
                Ok(step) if step.is_skipped() && trainer.loss_scale() < view.loss_scale => {}
                Ok(_) => break true,
                Err(TrainError::NoGradients | TrainError::NonFinite(_)) => break false,
                Err(error) => return Err(error),
            }
        };
        view.skipped_steps = trainer.skipped_steps();
        let fingerprint = |(name, gradient): (&str, _)| (name.to_owned(), stats::fingerprint(gradient));
        view.averaged_fingerprints = view.averaged.iter().map(fingerprint).collect();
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

/// What the judge gets to see of each rank. `repeat` is how far two runs of the very same operations may differ.
pub(super) fn observations(views: &[RankView], cell: &Cell, repeat: f64) -> Vec<RankObservation> {
    let of_rank = |(rank, view): (usize, &RankView)| {
        let has_gradients = view.local.values().any(|local| local.norm > 0.0);
        RankObservation {
            loss: view.loss,
            loss_scale: view.loss_scale,
            skipped_steps: view.skipped_steps,
            lost_strategy: cell.checkpointing == Checkpointing::Ops && view.loss_without_strategy,
            twin: views[..rank].iter().position(|other| has_gradients && are_twins(other, view, repeat)),
        }
    };
    views.iter().enumerate().map(of_rank).collect()
}

/// Whether two ranks have the same gradients before reduction. Where a `repeat` may differ, their norms decide.
fn are_twins(a: &RankView, b: &RankView, repeat: f64) -> bool {
    let (mut difference, mut whole) = (0.0, 0.0);
    for (name, own) in &a.local {
        difference += b.local.get(name).map_or(f64::INFINITY, |other| (own.norm - other.norm).powi(2));
        whole += own.norm.powi(2);
    }
    a.local == b.local || difference < (10.0 * repeat).powi(2) * whole
}
