//! Watching the first steps of a loop that is not ours.

mod watch;
mod watching;

use burn::module::Module;
use gradzoo_ops::AnyTensor;
use gradzoo_training::{Gradients, Objective, Step, StepObserver, TrainError, Trainer};
use watching::Watching;

use crate::{CellReport, Finding, PATIENCE, Recipe, Report, Verdict};

const ID: &str = "monitor";

/// Reports, within the first steps of your own loop, which parameters are not training and why.
///
/// It only reads, so the run is the same with it and without. It holds hashes and a few sampled values, but no
/// weights. Once it has reported, its calls do nothing.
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
/// # assert_eq!(lost, ["0.weight 0.bias"]);
/// ```
pub struct Monitor {
    patience: usize,
    state: State,
}

enum State {
    New(Recipe),
    Watching(Box<Watching>),
    Stopped(Finding),
    Done,
}

impl Monitor {
    /// Takes the declaration and the exemptions of `recipe`. The model already has its techniques.
    pub fn new(recipe: Recipe) -> Self {
        Self { patience: PATIENCE, state: State::New(recipe) }
    }

    /// Sets how many steps a parameter may wait for a gradient. The default is 8. Once batches have differed in what
    /// they reach, it waits eight times as long. Raise it for a branch that is rarer still.
    pub fn patience(self, steps: usize) -> Self {
        Self { patience: steps.max(1), ..self }
    }

    /// Call it with what `backward` returned, for each micro-batch, before the optimizer takes the gradients.
    pub fn after_backward<M: Module>(&mut self, model: &M, gradients: &burn::tensor::Gradients) {
        self.see(model, |_, value| value.gradient(gradients));
    }

    /// Call it after each step of the optimizer, with that step's learning rate. It returns the report, once.
    ///
    /// That is as soon as everything has moved, or when its [patience](Self::patience) ends. While the rate still
    /// rises, it keeps waiting for parameters that have a gradient and have not moved. A step that the loop skips
    /// because its gradients overflowed does not count, whether this is called for it or not.
    pub fn after_update<M: Module>(&mut self, model: &M, learning_rate: f64) -> Option<Report> {
        let cell = match std::mem::replace(&mut self.state, State::Done) {
            State::Done => return None,
            State::Stopped(finding) => CellReport::stopped(ID, finding),
            State::New(_) => {
                let detail = "`after_update` was called before any `after_backward`";
                CellReport::stopped(ID, Finding::of_cell(Verdict::NoGradient, detail))
            }
            State::Watching(mut watching) => {
                watching.update(model, learning_rate);
                if !watching.is_over(self.patience) {
                    self.state = State::Watching(watching);
                    return None;
                }
                watching.conclude(model, self.patience)
            }
        };
        Some(Report::new(vec![cell]))
    }

    /// Takes a step of `trainer` and watches it, in the place of the two calls above. A skipped step does not count.
    pub fn step<M: Module, O: Objective<M>>(
        &mut self,
        trainer: &mut Trainer<M>,
        objective: &O,
        micro_batches: &[O::Batch],
    ) -> Result<(Step, Option<Report>), TrainError> {
        let model = (!matches!(self.state, State::Done)).then(|| trainer.model().clone());
        // Before the forward pass, after which the trainer commits the running statistics.
        self.begin(trainer.model());
        let step = trainer.step_observed(objective, micro_batches, &mut Observer { monitor: self, model })?;
        let report =
            (!step.is_skipped()).then(|| self.after_update(trainer.model(), trainer.learning_rate()));
        Ok((step, report.flatten()))
    }

    /// Reports on a run that has ended before the monitor has spoken. From three steps on, a parameter without a
    /// gradient fails; before that it is left unchecked. A run in which nothing was shown to train is inconclusive.
    pub fn finish<M: Module>(mut self, model: &M) -> Option<Report> {
        self.begin(model);
        let cell = match self.state {
            State::Watching(watching) => watching.conclude(model, self.patience.min(3)),
            State::Stopped(finding) => CellReport::stopped(ID, finding),
            State::New(_) | State::Done => return None,
        };
        Some(Report::new(vec![cell]))
    }

    /// The model is first read here, after a forward pass. Reading a lazy one earlier would change what it draws.
    fn see<M: Module>(&mut self, model: &M, gradient: impl Fn(&str, &AnyTensor) -> Option<AnyTensor>) {
        self.begin(model);
        if let State::Watching(watching) = &mut self.state {
            watching.see(model, gradient);
        }
    }

    fn begin<M: Module>(&mut self, model: &M) {
        if let State::New(recipe) = &self.state {
            self.state = match Watching::new(recipe, model) {
                Ok(watching) => State::Watching(Box::new(watching)),
                Err(error) => State::Stopped(Finding::of_cell(Verdict::EmptySelection, error)),
            };
        }
    }
}

/// Lets go of the model before the update, so that the old weights can be freed.
struct Observer<'a, M> {
    monitor: &'a mut Monitor,
    model: Option<M>,
}

impl<M: Module> StepObserver for Observer<'_, M> {
    fn averaged(&mut self, _: f64, gradients: &Gradients) {
        if let Some(model) = self.model.take() {
            self.monitor.see(&model, |name, _| gradients.get(name).cloned());
        }
    }
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Monitor").field("patience", &self.patience).finish_non_exhaustive()
    }
}
