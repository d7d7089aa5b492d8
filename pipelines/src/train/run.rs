//! The steps of a fine-tune, on each of its ranks.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use burn::tensor::{Device, Tensor};
use gradzoo_conformance::{Monitor, Report, Status};
use gradzoo_models::{Prompt, StableDiffusion};
use gradzoo_ops::{AnyTensor, Precision, Rng, params};
use gradzoo_training::threads::{joined, on_threads};
use gradzoo_training::{Collective, CollectiveError, LossError, Objective, StepConfig, TrainError, Trainer};
use serde_json::Value;

use super::output::{Output, STATE};
use super::selection::Prepared;
use crate::data::Dataset;
use crate::error::refuse;
use crate::pipeline::prompt;
use crate::{ClipTokenizer, Ending, Event, FineTune, Pipeline, PipelineError, embeddings};

pub(super) struct Run<'a> {
    pub(super) tune: &'a FineTune,
    pub(super) data: Dataset,
    pub(super) config: StepConfig,
    pub(super) learning_rate: f64,
    pub(super) steps: u64,
    pub(super) ranks: usize,
    pub(super) settings: Value,
    pub(super) checkpoint: Option<PathBuf>,
    /// Only in the first process.
    pub(super) output: Option<Output>,
    pub(super) tell: &'a (dyn Fn(Event<'_>) + Sync),
}

/// What a rank tells the others after each step. The highest counts.
const GO_ON: u8 = 0;
const INTERRUPTED: u8 = 1;
const NOT_TRAINING: u8 = 2;

struct Rank<'a> {
    trainer: Trainer<StableDiffusion>,
    /// A second connection, beside the trainer's.
    others: Box<dyn Collective>,
    device: Device,
    /// Only rank 0 has one. The ranks hold the same bits, so one is enough.
    monitor: Option<Monitor>,
    words: (&'a [ClipTokenizer], usize),
    is_whole: bool,
}

impl Run<'_> {
    pub(super) fn go(
        self,
        Prepared { pipeline, recipe, is_whole }: Prepared,
        devices: &[Device],
    ) -> Result<Ending, PipelineError> {
        let (positions, transport) = (pipeline.positions(), &self.tune.transport);
        let Pipeline { model, vae, tokenizers, device, has_zero_negative, notes } = pipeline;
        // Mixed precision rounds the frozen weights, and a whole model is to be saved with them as they were.
        let keeps =
            |value: &AnyTensor| is_whole && self.tune.precision != Precision::F32 && !value.is_trainable();
        let mut frozen: HashMap<_, _> =
            params::values(&model).into_iter().filter(|(_, value)| keeps(value)).collect();
        let lines =
            transport.connect(self.ranks, devices)?.into_iter().zip(transport.connect(self.ranks, devices)?);
        let starts = Vec::from_iter(lines.map(|lines| (lines, model.clone())));
        drop(model);

        let words = (&tokenizers[..], positions);
        let ended = on_threads("rank", starts, |(((device, ranks), (_, others)), model)| {
            let (device, monitor) = (
                device.without_autodiff().autodiff(),
                (ranks.rank() == 0).then(|| Monitor::new(recipe.clone())),
            );
            let trainer = Trainer::distributed(&model, &device, self.config.clone(), ranks)?;
            drop(model);
            let mut rank = Rank { trainer, others, device, monitor, words, is_whole };
            Ok((self.train(&mut rank)?, rank.trainer.into_model()))
        });
        let mut results = Vec::from_iter(ended.into_iter().map(joined));
        // A rank that only lost another is not the cause.
        results.sort_by_key(|result| matches!(result, Err(PipelineError::Train(TrainError::Collective(_)))));
        let (ending, model) = results.into_iter().collect::<Result<Vec<_>, PipelineError>>()?.swap_remove(0);
        if let (Ending::Finished, Some(output)) = (&ending, &self.output) {
            output.result(|folder| match is_whole {
                true => {
                    let model = gradzoo_lora::merge(params::map(model, |name, _| frozen.remove(name)))?;
                    Ok(Pipeline { model, vae, tokenizers, device, has_zero_negative, notes }
                        .save(folder, Precision::F32)?)
                }
                false => self.save_parts(&model, folder),
            })?;
        }
        Ok(ending)
    }

    fn train(&self, rank: &mut Rank<'_>) -> Result<Ending, PipelineError> {
        let leads = rank.others.rank() == 0;
        let tell = |event: Event<'_>| {
            if leads {
                (self.tell)(event)
            }
        };
        if let Some(checkpoint) = &self.checkpoint {
            rank.trainer.load_state(&checkpoint.join(STATE))?;
            tell(Event::Note(&format!("resuming after step {}", rank.trainer.steps())));
        }
        let (mut saved, mut failure) = (rank.trainer.steps(), None);
        if saved > self.steps {
            return refuse(
                "max_train_steps",
                format!("at least the {saved} steps that the checkpoint has taken"),
                self.steps,
            );
        }
        let starts = rank.others.gather(format!("{saved} {} {}", self.steps, self.settings).into_bytes())?;
        if let Some(other) = starts.iter().position(|start| *start != starts[0]) {
            return Err(CollectiveError::OutOfStep(format!(
                "ranks 0 and {other} differ in their settings, data or checkpoint"
            ))
            .into());
        }
        loop {
            let mut judge = |report: Option<Report>| match report {
                Some(report) if report.status() == Status::Fail => failure = Some(report),
                // The few steps that a resumed run has left may rightly show nothing.
                Some(report) if report.status() == Status::Inconclusive && self.checkpoint.is_none() => {
                    failure = Some(report);
                }
                Some(report) => tell(Event::Checked(&report)),
                None => {}
            };
            if rank.trainer.steps() < self.steps {
                judge(self.step(rank, &tell)?);
            }
            let done = rank.trainer.steps();
            if done == self.steps {
                judge(rank.monitor.take().and_then(|monitor| monitor.finish(rank.trainer.model())));
            }
            let own = match &failure {
                Some(_) => NOT_TRAINING,
                None if self.tune.interrupt.load(Ordering::Relaxed) => INTERRUPTED,
                None => GO_ON,
            };
            let agreed = rank.others.gather(vec![own])?.concat().into_iter().max().unwrap_or(own);
            if agreed == NOT_TRAINING {
                return Ok(Ending::NotTraining(failure));
            }
            let every = self.tune.checkpoint_every;
            let is_due =
                agreed == INTERRUPTED || (every > 0 && (done.is_multiple_of(every) || done == self.steps));
            if let Some(output) = self.output.as_ref().filter(|_| leads && is_due && done > saved) {
                tell(Event::Saved(&output.checkpoint(
                    done,
                    &self.settings,
                    self.tune.checkpoints_kept,
                    |folder| {
                        rank.trainer.save_state(&folder.join(STATE))?;
                        if rank.is_whole { Ok(()) } else { self.save_parts(rank.trainer.model(), folder) }
                    },
                )?));
                saved = done;
            }
            if done == self.steps {
                return Ok(Ending::Finished);
            } else if agreed == INTERRUPTED {
                return Ok(Ending::Interrupted(done));
            }
        }
    }

    /// It returns the monitor's report, when there is one.
    fn step(&self, rank: &mut Rank<'_>, tell: &dyn Fn(Event<'_>)) -> Result<Option<Report>, PipelineError> {
        let (FineTune { accumulation, batch_size, seed, .. }, step) = (self.tune, rank.trainer.steps());
        let batch = |index: usize| {
            let first =
                ((step as usize * accumulation + index) * self.ranks + rank.others.rank()) * batch_size;
            let samples = (first..first + batch_size)
                .map(|position| self.data.sample(&Rng::new(*seed).fork("data"), position));
            let (latents, texts, time_ids): (Vec<_>, Vec<_>, Vec<_>) = samples.collect::<Result<_, _>>()?;
            let latents = AnyTensor::from(Tensor::cat(latents, 0)).constant_on(&rank.device).into_ranked();
            Ok((latents, prompt(rank.words.0, rank.words.1, &texts, &time_ids)?))
        };
        let batches: Vec<_> = (0..*accumulation).map(batch).collect::<Result<_, PipelineError>>()?;
        let learning_rate = self.learning_rate * self.tune.share(step, self.steps);
        rank.trainer.set_learning_rate(learning_rate);
        let (taken, report) = match &mut rank.monitor {
            Some(monitor) => monitor.step(&mut rank.trainer, &Denoising, &batches)?,
            None => (rank.trainer.step(&Denoising, &batches)?, None),
        };
        if !taken.is_skipped() {
            tell(Event::Step { done: step + 1, of: self.steps, loss: taken.loss(), learning_rate });
        }
        Ok(report)
    }

    /// The adapters and the token, whichever there are.
    fn save_parts(&self, model: &StableDiffusion, folder: &Path) -> Result<(), PipelineError> {
        let has_adapters = !gradzoo_lora::adapter_names(model).is_empty();
        for dialect in self.tune.dialects.iter().filter(|_| has_adapters) {
            gradzoo_lora::save(model, &folder.join(dialect.file_name()), *dialect)?;
        }
        Ok(self
            .tune
            .selection
            .token
            .iter()
            .try_for_each(|(token, _)| embeddings::save(model, token, folder))?)
    }
}

struct Denoising;

impl Objective<StableDiffusion> for Denoising {
    /// A picture is a clip of one frame here.
    type Batch = (Tensor<5>, Prompt);

    fn loss(
        &self,
        model: &StableDiffusion,
        (latents, prompt): &Self::Batch,
        rng: &mut Rng,
    ) -> Result<Tensor<1>, LossError> {
        Ok(model.video_loss(latents.clone(), prompt, rng)?)
    }

    fn draws_from_burn(&self) -> bool {
        false
    }
}
