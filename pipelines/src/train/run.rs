//! The steps of a fine-tune, on each of its ranks.

use std::path::PathBuf;
use std::sync::atomic::Ordering;

use burn::tensor::{Device, Tensor};
use gradzoo_conformance::{Monitor, Recipe, Report, Status, Verdict};
use gradzoo_families::{Guidance, PromptedClips};
use gradzoo_models::StableDiffusion;
use gradzoo_ops::{AnyTensor, Rng, params};
use gradzoo_training::threads::{joined, on_threads};
use gradzoo_training::{
    Collective, CollectiveError, Snapshot, Step, StepConfig, TrainError, Trainer, evaluate,
};

use super::learning::{LossWatch, Start};
use super::output::{Output, REPORT, STATE};
use super::saving::{Occasion, Saver, Surroundings};
use super::selection::Prepared;
use super::settings::Settings;
use crate::data::Dataset;
use crate::error::refuse;
use crate::prompter::Prompter;
use crate::{Ending, Event, FineTune, Pipeline, PipelineError};

pub(super) struct Run<'a> {
    pub(super) tune: &'a FineTune,
    pub(super) data: Dataset,
    pub(super) config: StepConfig,
    pub(super) learning_rate: f64,
    pub(super) steps: u64,
    pub(super) ranks: usize,
    pub(super) settings: Settings,
    pub(super) checkpoint: Option<PathBuf>,
    pub(super) tell: &'a (dyn Fn(Event<'_>) + Sync),
}

/// A run with more trainable values than this keeps no earlier state to go back to, which would take gigabytes.
const MOST_KEPT_VALUES: usize = 20_000_000;
/// The steps that a monitor needs for a verdict.
const TRIAL_STEPS: u64 = 3;

/// What a rank tells the others after each step. The highest counts.
const GO_ON: u8 = 0;
const INTERRUPTED: u8 = 1;
const NOT_TRAINING: u8 = 2;

struct Rank<'a> {
    run: &'a Run<'a>,
    trainer: Trainer<StableDiffusion>,
    /// A second connection, beside the trainer's.
    others: Box<dyn Collective>,
    device: Device,
    prompter: &'a Prompter,
    /// Only rank 0 has one.
    saver: Option<Saver<'a>>,
    losses: LossWatch,
    /// The state before the last step, whose loss was finite. Only if little trains.
    last_good: Option<Snapshot>,
}

impl Run<'_> {
    /// Only the first process has an `output`.
    pub(super) fn go(
        self,
        Prepared { pipeline, recipe, is_whole }: Prepared,
        devices: &[Device],
        output: Option<Output>,
    ) -> Result<Ending, PipelineError> {
        let surroundings = is_whole.then(|| Surroundings::of(&pipeline, self.tune.precision));
        let mut saver = output.map(|output| Saver::new(self.tune, &self.settings, output, surroundings));
        let Pipeline { model, prompter, .. } = pipeline;
        let connect = || self.tune.transport.connect(self.ranks, devices);
        let lines = connect()?.into_iter().zip(connect()?).zip(connect()?);
        let starts = Vec::from_iter(lines.map(|lines| (lines, model.clone(), saver.take())));
        drop(model);

        let ended = on_threads("rank", starts, |(lines, model, saver)| {
            let (((device, trainers), (_, others)), (_, monitors)) = lines;
            let device = device.without_autodiff().autodiff();
            let trainer = Trainer::distributed(&model, &device, self.config.clone(), trainers)?;
            drop(model);
            let (prompter, losses) = (&prompter, LossWatch::default());
            Rank { run: &self, trainer, others, device, prompter, saver, losses, last_good: None }
                .run(&recipe, monitors)
        });
        let mut results = Vec::from_iter(ended.into_iter().map(joined));
        // A rank that only lost another, or only heard of a finding, is not the cause.
        results.sort_by_key(|result| match result {
            Err(PipelineError::Train(TrainError::Collective(_))) => 2,
            Err(_) => 0,
            Ok(Ending::NotTraining(Some(_))) => 1,
            Ok(_) => 3,
        });
        results.swap_remove(0)
    }
}

impl Rank<'_> {
    fn run(mut self, recipe: &Recipe, monitors: Box<dyn Collective>) -> Result<Ending, PipelineError> {
        let start = Start::of(self.trainer.model());
        if let Some(report) = self.resume(recipe)? {
            return Ok(self.not_training(Some(report)));
        }
        let ending = match self.train(self.monitor(recipe).ranks(monitors), &start) {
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
                let model = self.trainer.into_model();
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

    fn monitor(&self, recipe: &Recipe) -> Monitor {
        let (run, taken) = (self.run, self.trainer.steps());
        let highest_share =
            taken.checked_sub(1).map_or(0.0, |last| run.tune.share(last.min(run.tune.warm_up), run.steps));
        Monitor::new(recipe.clone()).resuming(taken as usize, run.learning_rate * highest_share)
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
        if taken > run.steps {
            return refuse(
                "max_train_steps",
                format!("at least the {taken} steps that the checkpoint has taken"),
                run.steps,
            );
        }
        let starts = self.others.gather(format!("{taken} {} {:?}", run.steps, run.settings).into_bytes())?;
        if let Some(other) = starts.iter().position(|start| *start != starts[0]) {
            let difference = format!("ranks 0 and {other} differ in their settings, data or checkpoint");
            return Err(CollectiveError::OutOfStep(difference).into());
        }
        let stored =
            run.checkpoint.as_ref().map(|checkpoint| checkpoint.join(REPORT)).filter(|path| path.exists());
        if let Some(report) = stored.map(|path| Report::load(&path)).transpose()? {
            // More steps can mend only a run that was too short to show anything.
            if report.status() != Status::Inconclusive || taken == run.steps {
                return Ok(Some(report));
            }
        }
        let Some(checkpoint) = &run.checkpoint else { return Ok(None) };
        if taken + TRIAL_STEPS > run.steps {
            if let Some(report) = self.trial(recipe)? {
                return Ok(Some(report));
            }
            self.trainer.load_state(&checkpoint.join(STATE))?;
        }
        if let Some(saver) = &mut self.saver
            && let Some(folder) = saver.start_from(checkpoint, taken)?
        {
            self.tell(Event::Note(&format!("what this run would replace is now in {}", folder.display())));
        }
        Ok(None)
    }

    /// Takes steps that are then thrown away, since too few are left to judge a resumed run by. It returns a failure.
    fn trial(&mut self, recipe: &Recipe) -> Result<Option<Report>, PipelineError> {
        let (mut monitor, end) = (self.monitor(recipe), self.trainer.steps() + TRIAL_STEPS);
        while self.trainer.steps() < end {
            self.take_step(&mut monitor)?;
        }
        Ok(monitor.finish(self.trainer.model()).filter(|report| report.status() == Status::Fail))
    }

    fn train(&mut self, mut monitor: Monitor, start: &Start) -> Result<Ending, PipelineError> {
        let Run { tune, steps, .. } = *self.run;
        while self.trainer.steps() < steps {
            let report = self.step(&mut monitor, start.values() <= MOST_KEPT_VALUES)?;
            let (failure, done) = (self.judge(report), self.trainer.steps());
            match self.agree(failure.is_some())? {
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
        start.check(self.trainer.model())?;
        if tune.checkpoint_every > 0 {
            self.save(Occasion::Asked)?;
        }
        Ok(Ending::Finished)
    }

    /// It returns the monitor's report, when there is one.
    fn step(&mut self, monitor: &mut Monitor, keeps_state: bool) -> Result<Option<Report>, PipelineError> {
        let before = keeps_state.then(|| self.trainer.snapshot());
        let (taken, report) = self.take_step(monitor)?;
        if !taken.is_skipped() {
            self.last_good = before;
            let (done, loss, learning_rate) =
                (self.trainer.steps(), taken.loss(), self.trainer.learning_rate());
            self.tell(Event::Step { done, of: self.run.steps, loss, learning_rate });
            if let Some(warning) = self.losses.see(done, loss) {
                self.tell(Event::Note(&warning));
            }
        }
        Ok(report)
    }

    fn take_step(&mut self, monitor: &mut Monitor) -> Result<(Step, Option<Report>), PipelineError> {
        let (run, step, rank) = (self.run, self.trainer.steps(), self.others.rank());
        let batches: Vec<_> = (0..run.tune.accumulation)
            .map(|index| self.batch(step, index, rank))
            .collect::<Result<_, _>>()?;
        // Trial steps may lie past the end. A warm-up goes on there, and a decay stays at its last rate.
        let scheduled = if step < run.tune.warm_up { step } else { step.min(run.steps - 1) };
        self.trainer.set_learning_rate(run.learning_rate * run.tune.share(scheduled, run.steps));
        Ok(monitor.step(&mut self.trainer, self.prompter.family, &batches)?)
    }

    /// No step has had the loss of the final weights. Every rank takes it on the first batch.
    fn check_last_update(&mut self) -> Result<(), PipelineError> {
        let model = params::independent_copy(&self.trainer.working_model(), AnyTensor::constant);
        let rng = self.run.config.rng(0, 0, 0);
        let loss: f64 =
            evaluate(self.prompter.family, &model, &self.batch(0, 0, 0)?, rng, &self.device)?.into_scalar();
        if !loss.is_finite() {
            return Err(TrainError::NonFiniteLoss(loss).into());
        }
        if let Some(warning) = self.losses.see_last(loss) {
            self.tell(Event::Note(&warning));
        }
        Ok(())
    }

    /// A rank's micro-batch with this `index` in a step.
    fn batch(&self, step: u64, index: usize, rank: usize) -> Result<PromptedClips, PipelineError> {
        let (run, FineTune { accumulation, batch_size, seed, .. }) = (self.run, self.run.tune);
        let first = ((step as usize * accumulation + index) * run.ranks + rank) * batch_size;
        let samples = (first..first + batch_size)
            .map(|position| run.data.sample(&Rng::new(*seed).fork("data"), position));
        let (latents, texts, framings): (Vec<_>, Vec<_>, Vec<_>) = samples.collect::<Result<_, _>>()?;
        let latents = AnyTensor::from(Tensor::cat(latents, 0)).constant_on(&self.device).into_ranked();
        Ok(PromptedClips { latents, prompt: self.prompter.prompt(&texts, &framings, Guidance::Toward)? })
    }

    /// Tells of a report that lets the run go on, and returns one that does not.
    fn judge(&self, report: Option<Report>) -> Option<Report> {
        let report = report?;
        match report.status() {
            Status::Pass => self.tell(Event::Checked(&report)),
            // The last steps of a decay may rightly show nothing. The result is still compared with the start.
            Status::Inconclusive
                if self.run.checkpoint.is_some() && self.trainer.steps() == self.run.steps => {}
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
