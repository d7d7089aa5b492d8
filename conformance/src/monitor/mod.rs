//! Watching a loop that is not ours, from its first step to its last.

#[cfg(feature = "learner")]
mod learner;
mod measured;
mod replicas;
mod resting;
mod skips;
mod watching;

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_ops::{AnyTensor, Precision};
use gradzoo_training::{Collective, Gradients, Objective, Step, StepObserver, TrainError, Trainer};
#[cfg(feature = "learner")]
pub use learner::{Monitored, NotTraining};
use replicas::Replicas;
use watching::{ID, Settings, Watching};

use crate::{CellReport, Finding, PATIENCE, Recipe, Report, Verdict};

/// Reports which parameters of your own loop are not training and why, within its first steps and until its end.
///
/// It only reads, so the run is the same with it and without. It holds hashes and a few sampled values, but no
/// weights. After its first verdict it looks at growing intervals, and in between its calls cost nothing.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::optim::{AdamWConfig, GradientsParams};
/// use burn::prelude::*;
/// use gradzoo_conformance::{Monitor, Recipe, Verdict};
///
/// let device = Device::flex().autodiff();
/// let mut model = [(); 2].map(|()| LinearConfig::new(4, 4).init(&device));
/// let mut optimizer = AdamWConfig::new().init();
/// let mut monitor = Monitor::new(Recipe::expecting(["*"]));
/// # let mut lost = Vec::new();
/// for _ in 0..10 {
///     let hidden = model[0].forward(Tensor::<2>::ones([2, 4], &device)).detach(); // The bug.
///     let gradients = model[1].forward(hidden).square().mean().backward();
///     monitor.after_backward(&model, &gradients);
///     let gradients = GradientsParams::from_grads(gradients, &model);
///     model = optimizer.step(1e-3, model, gradients);
///     if let Some(report) = monitor.after_update(&model, 1e-3) {
///         eprintln!("{report}");
///         # lost.push(report.cells()[0].params_with(Verdict::NoGradient).join(" "));
///     }
/// }
/// # let last = monitor.finish(&model).unwrap();
/// # assert_eq!(last.status(), gradzoo_conformance::Status::Fail);
/// # assert_eq!(lost, ["0.weight 0.bias"]);
/// ```
pub struct Monitor {
    settings: Settings,
    replicas: Option<Replicas>,
    state: State,
}

enum State {
    New,
    Watching(Box<Watching>),
    /// It cannot watch this run.
    Stopped {
        finding: Finding,
        is_told: bool,
    },
}

impl Monitor {
    /// Takes the declaration and the exemptions of `recipe`. The model already has its techniques.
    pub fn new(recipe: Recipe) -> Self {
        let settings =
            Settings { recipe, patience: PATIENCE, compares_ranks: false, steps: 0, highest_rate: 0.0 };
        Self { settings, replicas: None, state: State::New }
    }

    /// Sets how many steps a parameter may wait for a gradient or an update. The default is 8. Once it has trained
    /// it may wait twice as long, and where batches differ in what they reach, eight times. Raise it for a branch or
    /// an optimizer whose turn is rarer still.
    pub fn patience(mut self, steps: usize) -> Self {
        self.settings.patience = steps.max(1);
        self
    }

    /// Says that the run goes on after these `steps`, in which its learning rate has been up to `highest_rate`.
    /// The last, tiny updates of a decay are then no finding.
    pub fn resuming(mut self, steps: usize, highest_rate: f64) -> Self {
        (self.settings.steps, self.settings.highest_rate) = (steps, highest_rate.abs());
        self
    }

    /// Also compares the weights of all ranks, bit for bit. Each rank needs a monitor with a connection of its own,
    /// which nothing else uses, and must call `after_update` equally often and then `finish`.
    pub fn ranks(mut self, connection: Box<dyn Collective>) -> Self {
        self.settings.compares_ranks = true;
        Self { replicas: Some(Replicas::new(connection)), ..self }
    }

    /// Call it with what `backward` returned, for each micro-batch, before the optimizer takes the gradients.
    pub fn after_backward<M: Module>(&mut self, model: &M, gradients: &burn::tensor::Gradients) {
        self.see(model, &|_, value| value.gradient(gradients));
    }

    /// Call it after each step of the optimizer, with that step's learning rate. With several optimizers, call it after
    /// each of them or after the last.
    ///
    /// It returns the first verdict as soon as everything has moved and kept its update, or when its
    /// [patience](Self::patience) ends. While the rate still rises, it keeps waiting for parameters that have a
    /// gradient and have not moved. After that it returns a report whenever something new fails.
    ///
    /// A step that the loop skips because its gradients overflowed does not count, whether this is called for it or not.
    pub fn after_update<M: Module>(&mut self, model: &M, learning_rate: f64) -> Option<Report> {
        self.end_step(model, learning_rate, None)
    }

    /// Takes a step of `trainer` and watches it and its loss, in the place of the two calls above. A skipped step does
    /// not count.
    pub fn step<M: Module, O: Objective<M>>(
        &mut self,
        trainer: &mut Trainer<M>,
        objective: &O,
        micro_batches: &[O::Batch],
    ) -> Result<(Step, Option<Report>), TrainError> {
        self.step_observed(trainer, objective, micro_batches, &mut ())
    }

    /// Like [`step`](Self::step), showing each stage to `observer` too.
    pub fn step_observed<M: Module, O: Objective<M>>(
        &mut self,
        trainer: &mut Trainer<M>,
        objective: &O,
        micro_batches: &[O::Batch],
        observer: &mut dyn StepObserver,
    ) -> Result<(Step, Option<Report>), TrainError> {
        // Before the forward pass, after which the trainer commits the running statistics.
        self.begin(trainer.model());
        if let State::Watching(watching) = &mut self.state
            && trainer.precision() != Precision::F32
        {
            watching.steps.expect_coarse_arithmetic();
        }
        let is_looking = matches!(&self.state, State::Watching(watching) if watching.steps.live.is_looking());
        let model = is_looking.then(|| trainer.model().clone());
        let (step_size, mut both) = (trainer.step_size(), Observer { monitor: self, model, other: observer });
        let step = trainer.step_observed(objective, micro_batches, &mut both)?;
        drop(both);
        if step.is_skipped() {
            return Ok((step, None));
        }
        if let State::Watching(watching) = &mut self.state
            && trainer.is_warming_up()
        {
            watching.steps.live.expect_rise();
        }
        Ok((step, self.end_step(trainer.model(), step_size, Some(step.loss()))))
    }

    /// Call it at the end of the run. It returns nothing only if the last report was a pass, and there is nothing to add.
    ///
    /// In a run of three steps or more, a parameter that has had no gradient fails; in a shorter one it is left
    /// unchecked. A run in which nothing was shown to train is inconclusive.
    #[must_use = "a run that is not training says so here"]
    pub fn finish<M: Module>(mut self, model: &M) -> Option<Report> {
        self.begin(model);
        let cell = match self.state {
            State::Watching(mut watching) => {
                if let Some(replicas) = &mut self.replicas {
                    replicas.compare(model, watching.steps.live.judge(), true);
                }
                watching.finish(model)?
            }
            State::Stopped { finding, .. } => CellReport::stopped(ID, finding),
            State::New => unreachable!("it has just begun"),
        };
        Some(Report::new(vec![cell]))
    }

    /// The model is first read here, after a forward pass. Reading a lazy one earlier would change what it draws.
    fn see<M: Module>(&mut self, model: &M, gradient: &dyn Fn(&str, &AnyTensor) -> Option<AnyTensor>) {
        self.begin(model);
        if let State::Watching(watching) = &mut self.state {
            watching.see(model, gradient);
        }
    }

    fn begin<M: Module>(&mut self, model: &M) {
        if let State::New = self.state {
            match Watching::new(&self.settings, model) {
                Ok(watching) => self.state = State::Watching(Box::new(watching)),
                Err(error) => self.stop(Finding::of_cell(Verdict::EmptySelection, error)),
            }
        }
    }

    /// Dropping the connection tells the other ranks.
    fn stop(&mut self, finding: Finding) {
        (self.state, self.replicas) = (State::Stopped { finding, is_told: false }, None);
    }

    fn end_step<M: Module>(&mut self, model: &M, learning_rate: f64, loss: Option<f64>) -> Option<Report> {
        if let State::New = self.state {
            let detail = "`after_update` was called before any `after_backward`";
            self.stop(Finding::of_cell(Verdict::NoGradient, detail));
        }
        let watching = match &mut self.state {
            State::Watching(watching) => watching,
            State::Stopped { finding, is_told: is_told @ false } => {
                *is_told = true;
                return Some(Report::new(vec![CellReport::stopped(ID, finding.clone())]));
            }
            _ => return None,
        };
        watching.update(model, learning_rate);
        let live = &mut watching.steps.live;
        if let Some(loss) =
            loss.filter(|loss| !loss.is_finite() && live.judge().run_facts().broken_loss.is_none())
        {
            live.judge().run_facts().broken_loss = Some((live.steps(), loss));
            live.end_look();
        }
        if self.replicas.as_mut().is_some_and(|replicas| replicas.after_step(model, live.judge())) {
            live.end_look();
        }
        Some(Report::new(vec![watching.advance(model)?]))
    }
}

/// Lets go of the model before the update, so that the old weights can be freed.
struct Observer<'a, M> {
    monitor: &'a mut Monitor,
    model: Option<M>,
    other: &'a mut dyn StepObserver,
}

impl<M: Module> StepObserver for Observer<'_, M> {
    fn loss(&mut self, loss: &Tensor<1>) {
        self.other.loss(loss);
    }

    fn local_gradients(&mut self, gradients: &Gradients) {
        self.other.local_gradients(gradients);
    }

    fn updated(&mut self, name: &str, before: &AnyTensor, after: &AnyTensor) {
        self.other.updated(name, before, after);
    }

    fn averaged(&mut self, loss: f64, gradients: &Gradients) {
        self.other.averaged(loss, gradients);
        if let Some(model) = self.model.take() {
            self.monitor.see(&model, &|name, _| gradients.get(name).cloned());
        }
    }
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Monitor").field("patience", &self.settings.patience).finish_non_exhaustive()
    }
}
