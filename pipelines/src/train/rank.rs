//! The steps of a fine-tune, on one of its ranks.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use burn::tensor::Device;
use gradzoo_conformance::{Monitor, Recipe, Report, Status, Verdict};
use gradzoo_training::{
    Collective, CollectiveError, Snapshot, Step, StepConfig, StepObserver, TrainError, Trainer, evaluate,
};

use super::learning::{LossWatch, Start};
use super::logs::{Logs, ModuleNorms, Record};
use super::output::{REPORT, STATE};
use super::saving::{Occasion, Saver};
use super::schedule::Schedule;
use super::settings::Settings;
use super::task::{ModelOf, Task};
use super::validation::Gallery;
use crate::error::refuse;
use crate::{Ending, Event, FineTune, PipelineError};

/// A run with more trainable values than this keeps no earlier state to go back to, which would take gigabytes.
const MOST_KEPT_VALUES: usize = 20_000_000;
/// The steps that a monitor needs for a verdict.
const TRIAL_STEPS: u64 = 3;

/// What a rank tells the others after each step. The highest counts.
const GO_ON: u8 = 0;
const INTERRUPTED: u8 = 1;
const NOT_TRAINING: u8 = 2;

/// What the first rank tells the others while it validates, so that they do not time out.
const BUSY: u8 = 3;

/// What all ranks of a run share.
pub(super) struct Plan<'a, T> {
    pub(super) tune: &'a FineTune,
    pub(super) task: T,
    pub(super) config: StepConfig,
    pub(super) schedule: Schedule<'a>,
    pub(super) settings: Settings,
    pub(super) checkpoint: Option<PathBuf>,
    pub(super) tell: &'a (dyn Fn(Event<'_>) + Sync),
}

pub(super) struct Rank<'a, T: Task> {
    run: &'a Plan<'a, T>,
    trainer: Trainer<ModelOf<T>>,
    /// A second connection, beside the trainer's.
    others: Box<dyn Collective>,
    device: Device,
    /// Only rank 0 has one.
    saver: Option<Saver<'a, T>>,
    logs: Logs,
    losses: LossWatch,
    /// The monitor's latest report, if that let the run go on.
    passed: Option<Report>,
    /// The state before the last step, whose loss was finite. Only if little trains.
    last_good: Option<Snapshot>,
}

impl<'a, T: Task> Rank<'a, T> {
    pub(super) fn new(
        run: &'a Plan<'a, T>,
        trainer: Trainer<ModelOf<T>>,
        others: Box<dyn Collective>,
        device: Device,
        saver: Option<Saver<'a, T>>,
    ) -> Self {
        let (logs, losses) = (Logs::default(), LossWatch::default());
        Self { run, trainer, others, device, saver, logs, losses, passed: None, last_good: None }
    }

    pub(super) fn run(
        mut self,
        recipe: &Recipe,
        monitors: Box<dyn Collective>,
    ) -> Result<Ending, PipelineError> {
        let start = Start::of(self.trainer.model());
        if let Some(report) = self.resume(recipe)? {
            return Ok(self.not_training(Some(report)));
        }
        let monitor = self.monitor(recipe).ranks(monitors);
        let ending = match self.train(monitor, &start) {
            Ok(ending) => ending,
            Err(error) => {
                if matches!(
                    error,
                    PipelineError::Train(TrainError::NonFinite(_) | TrainError::NonFiniteLoss(_))
                ) {
                    self.go_back();
                }
                // If saving fails too, the first error is the one to tell.
                if let Err(second) = self.save(Occasion::Failure(None)) {
                    self.tell(Event::Note(&format!("the last good state could not be saved: {second}")));
                }
                return Err(error);
            }
        };
        match (&ending, &self.saver) {
            (Ending::Finished, Some(saver)) => {
                // The moments go first, since writing a whole model takes memory too.
                let model = self.trainer.averaged_model();
                drop(self.trainer);
                saver.result(&model)?;
            }
            (Ending::NotTraining(Some(report)), _)
                if !report.cells()[0].params_with(Verdict::NonFinite).is_empty() =>
            {
                self.go_back();
                self.save(Occasion::Failure(None))?;
            }
            (Ending::NotTraining(report), _) => self.save(Occasion::Failure(report.as_ref()))?,
            _ => {}
        }
        Ok(ending)
    }

    fn monitor(&mut self, recipe: &Recipe) -> Monitor {
        let taken = self.trainer.steps();
        self.trainer.set_learning_rate(self.run.schedule.highest_so_far(taken));
        let steps = taken..self.run.schedule.steps.max(taken + TRIAL_STEPS);
        let recipe = self.run.task.recipe_for(steps).unwrap_or(recipe);
        let monitor = Monitor::new(recipe.clone()).patience(self.run.task.patience());
        monitor.resuming(taken as usize, self.trainer.step_size())
    }

    fn go_back(&mut self) {
        if let Some(snapshot) = self.last_good.take() {
            self.trainer.rewind(snapshot);
        }
    }

    /// Loads the checkpoint, if there is one. It returns the report that stopped its run, if that still holds.
    fn resume(&mut self, recipe: &Recipe) -> Result<Option<Report>, PipelineError> {
        let run = self.run;
        if let Some(checkpoint) = &run.checkpoint {
            self.trainer.load_state(&checkpoint.join(STATE))?;
            self.tell(Event::Note(&format!("resuming after step {}", self.trainer.steps())));
        }
        let taken = self.trainer.steps();
        if taken > run.schedule.steps {
            return refuse(
                "max_train_steps",
                format!("at least the {taken} steps that the checkpoint has taken"),
                run.schedule.steps,
            );
        }
        let starts =
            self.others.gather(format!("{taken} {} {:?}", run.schedule.steps, run.settings).into_bytes())?;
        if let Some(other) = starts.iter().position(|start| *start != starts[0]) {
            let difference = format!("ranks 0 and {other} differ in their settings, data or checkpoint");
            return Err(CollectiveError::OutOfStep(difference).into());
        }
        let stored =
            run.checkpoint.as_ref().map(|checkpoint| checkpoint.join(REPORT)).filter(|path| path.exists());
        if let Some(report) = stored.map(|path| Report::load(&path)).transpose()? {
            // More steps can mend only a run that was too short to show anything.
            if report.status() != Status::Inconclusive || taken == run.schedule.steps {
                return Ok(Some(report));
            }
        }
        let Some(checkpoint) = &run.checkpoint else {
            self.open_logs(None);
            return Ok(None);
        };
        if taken + TRIAL_STEPS > run.schedule.steps {
            if let Some(report) = self.trial(recipe)? {
                return Ok(Some(report));
            }
            self.trainer.load_state(&checkpoint.join(STATE))?;
        }
        let superseded =
            self.saver.as_mut().map(|saver| saver.start_from(checkpoint, taken)).transpose()?.flatten();
        if let Some(folder) = &superseded {
            self.tell(Event::Note(&format!("what this run would replace is now in {}", folder.display())));
        }
        self.open_logs(superseded.as_deref());
        Ok(None)
    }

    fn open_logs(&mut self, superseded: Option<&Path>) {
        if self.saver.is_some() {
            self.logs = Logs::open(self.run.tune, self.trainer.steps(), superseded);
        }
    }

    /// Takes steps that are then thrown away, since too few are left to judge a resumed run by. It returns a failure.
    fn trial(&mut self, recipe: &Recipe) -> Result<Option<Report>, PipelineError> {
        let (mut monitor, end) = (self.monitor(recipe), self.trainer.steps() + TRIAL_STEPS);
        while self.trainer.steps() < end {
            self.take_step(&mut monitor, &mut ())?;
        }
        Ok(monitor.finish(self.trainer.model()).filter(|report| report.status() == Status::Fail))
    }

    fn train(&mut self, mut monitor: Monitor, start: &Start) -> Result<Ending, PipelineError> {
        let (tune, steps) = (self.run.tune, self.run.schedule.steps);
        if self.trainer.steps() == 0 && tune.validation.is_some() {
            self.log(None, true)?;
        }
        while self.trainer.steps() < steps {
            let (record, report) = self.step(&mut monitor, start.values() <= MOST_KEPT_VALUES)?;
            let (failure, done) = (self.judge(report), self.trainer.steps());
            let outlook = self.agree(failure.is_some())?;
            // Before the checkpoint, so that the log of a run which is resumed from that lacks no step.
            if record.is_some() {
                self.log(record, outlook != NOT_TRAINING)?;
            }
            match outlook {
                NOT_TRAINING => return Ok(self.not_training(failure)),
                // The last step's checkpoint waits for the verdict.
                _ if done == steps => {}
                INTERRUPTED => {
                    self.save(Occasion::Asked)?;
                    return Ok(Ending::Interrupted(done));
                }
                _ if tune.checkpoint_every > 0 && done.is_multiple_of(tune.checkpoint_every) => {
                    self.save(Occasion::Asked)?;
                }
                _ if self.saver.as_ref().is_some_and(Saver::is_time) => self.save(Occasion::Timer)?,
                _ => {}
            }
        }
        let failure = self.judge(monitor.finish(self.trainer.model()));
        if self.agree(failure.is_some())? == NOT_TRAINING {
            return Ok(self.not_training(failure));
        }
        self.check_last_update()?;
        start.check(&self.trainer.averaged_model())?;
        // A run that goes on from a sound checkpoint may have only the last, tiny steps of a decay.
        let has_to_show =
            self.run.checkpoint.as_ref().is_none_or(|checkpoint| checkpoint.join(REPORT).exists());
        let unseen =
            self.passed.as_ref().filter(|_| has_to_show).and_then(|report| start.unseen_part(report));
        if self.agree(unseen.is_some())? == NOT_TRAINING {
            return Ok(self.not_training(unseen));
        }
        if tune.checkpoint_every > 0 {
            self.save(Occasion::Asked)?;
        }
        Ok(Ending::Finished)
    }

    /// It returns the step's figures unless it was skipped, and the monitor's report when there is one.
    fn step(
        &mut self,
        monitor: &mut Monitor,
        keeps_state: bool,
    ) -> Result<(Option<Record>, Option<Report>), PipelineError> {
        let (before, mut modules) = (keeps_state.then(|| self.trainer.snapshot()), ModuleNorms::default());
        let observer: &mut dyn StepObserver =
            if self.logs.wants_modules(self.trainer.steps() + 1) { &mut modules } else { &mut () };
        let (taken, report) = self.take_step(monitor, observer)?;
        if taken.is_skipped() {
            return Ok((None, report));
        }
        self.last_good = before;
        let (done, loss, learning_rate) = (self.trainer.steps(), taken.loss(), self.trainer.learning_rate());
        self.tell(Event::Step { done, of: self.run.schedule.steps, loss, learning_rate });
        if let Some(warning) = self.losses.see(done, loss) {
            self.tell(Event::Note(&warning));
        }
        let step_size = self.run.tune.prodigy.map(|_| self.trainer.step_size());
        Ok((
            Some(Record { loss, learning_rate, step_size, gradient_norm: taken.gradient_norm(), modules }),
            report,
        ))
    }

    fn take_step(
        &mut self,
        monitor: &mut Monitor,
        observer: &mut dyn StepObserver,
    ) -> Result<(Step, Option<Report>), PipelineError> {
        let (run, step) = (self.run, self.trainer.steps());
        let (first, mut batches) = (step as usize * run.tune.accumulation, Vec::new());
        for round in first..first + run.tune.accumulation {
            batches.extend(run.task.of_round(round, self.others.rank(), &self.device)?);
        }
        self.trainer.set_learning_rate(run.schedule.rate(step));
        Ok(monitor.step_observed(&mut self.trainer, run.task.family(), &batches, observer)?)
    }

    /// Writes down the latest step, after any validation that is due if the run `is_sound`.
    fn log(&mut self, record: Option<Record>, is_sound: bool) -> Result<(), PipelineError> {
        let validation_loss = if is_sound { self.validate()? } else { None };
        self.logs.write(self.trainer.steps(), record.as_ref(), validation_loss);
        for note in self.logs.notes() {
            self.tell(Event::Note(&note));
        }
        Ok(())
    }

    /// The first rank does it, and returns the loss.
    fn validate(&mut self) -> Result<Option<f64>, PipelineError> {
        let (run, done) = (self.run, self.trainer.steps());
        let Some(validation) = run.tune.validation.as_ref().filter(|own| own.is_due(done, &run.schedule))
        else {
            return Ok(None);
        };
        if self.saver.is_none() {
            while self.others.gather(vec![GO_ON])?[0] == [BUSY] {}
            return Ok(None);
        }
        let model = self.trainer.inference_model();
        // A connection that is lost here fails the next call too.
        let mut beat = || drop(self.others.gather(vec![BUSY]));
        let losses = run.task.validation_losses(validation, &model, &self.device, &mut beat)?;
        let loss = losses.iter().sum::<f64>() / losses.len() as f64;
        (run.tell)(Event::Validated { done, loss });
        if done > 0 {
            let missing = |why: &dyn Display| {
                (run.tell)(Event::Note(&format!("pictures of step {done} are missing: {why}")))
            };
            let mut gallery = Gallery::new(run.tune, &mut self.logs, done, &mut beat);
            match run.task.draw(validation, model, &self.device, &mut gallery) {
                Ok(()) if gallery.is_cut_short => missing(&"the run was interrupted"),
                Ok(()) => {}
                Err(error) => missing(&error),
            }
        }
        self.others.gather(vec![GO_ON])?;
        Ok(Some(loss))
    }

    /// No step has had the loss of the final weights. Every rank takes it on the first batch.
    fn check_last_update(&mut self) -> Result<(), PipelineError> {
        let (run, model) = (self.run, self.trainer.inference_model());
        let batch = run.task.of_round(0, 0, &self.device)?.swap_remove(0);
        let loss = evaluate(run.task.family(), &model, &batch, run.config.rng(0, 0, 0), &self.device)?;
        let loss = loss.into_scalar::<f64>() / T::loss_factor(&batch);
        if !loss.is_finite() {
            return Err(TrainError::NonFiniteLoss(loss).into());
        }
        if let Some(warning) = self.losses.see_last(loss) {
            self.tell(Event::Note(&warning));
        }
        Ok(())
    }

    /// Tells of a report that lets the run go on, and returns one that does not.
    fn judge(&mut self, report: Option<Report>) -> Option<Report> {
        let report = report?;
        match report.status() {
            Status::Pass => {
                self.tell(Event::Checked(&report));
                self.passed = Some(report);
            }
            // The last steps of a decay may rightly show nothing. The result is still compared with the start.
            Status::Inconclusive
                if self.run.checkpoint.is_some() && self.trainer.steps() == self.run.schedule.steps => {}
            _ => return Some(report),
        }
        None
    }

    fn agree(&mut self, has_failed: bool) -> Result<u8, CollectiveError> {
        let own = if has_failed {
            NOT_TRAINING
        } else if self.run.tune.interrupt.load(Ordering::Relaxed) {
            INTERRUPTED
        } else {
            GO_ON
        };
        Ok(self.others.gather(vec![own])?.concat().into_iter().max().unwrap_or(own))
    }

    /// The ranks have the same gradients and compare their weights, so the first one's report stands for all.
    fn not_training(&self, report: Option<Report>) -> Ending {
        Ending::NotTraining(report.filter(|_| self.run.tune.transport.process() == 0))
    }

    fn save(&mut self, occasion: Occasion<'_>) -> Result<(), PipelineError> {
        let Some(saver) = &mut self.saver else { return Ok(()) };
        if let Some(folder) = saver.checkpoint(&self.trainer, occasion)? {
            self.tell(Event::Saved(&folder));
        }
        Ok(())
    }

    fn tell(&self, event: Event<'_>) {
        if self.saver.is_some() {
            (self.run.tell)(event);
        }
    }
}
