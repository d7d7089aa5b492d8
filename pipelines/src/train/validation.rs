//! Pictures and a loss on fixed samples, during a run. Neither changes the run.

use std::fs;
use std::sync::atomic::Ordering;

use gradzoo_families::PromptedClips;
use gradzoo_ops::Rng;
use gradzoo_ops::files::FileError;

use super::FineTune;
use super::batches::Batches;
use super::schedule::Schedule;
use crate::error::{refuse, within};
use crate::{Data, Frames, Method, Pipeline, PipelineError, Sampling};

const FOLDER: &str = "validation";
/// That of diffusers' DreamBooth scripts.
const SAMPLER_STEPS: usize = 25;
/// Each sample is noised to these shares of the timesteps.
const NOISE_LEVELS: [f64; 4] = [0.2, 0.4, 0.6, 0.8];
const USUAL_SAMPLES: usize = 4;

/// What a run shows of itself at intervals and at its end. With an EMA, it shows that.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Validation {
    /// What the pictures show. Without any there is only the loss.
    pub prompts: Vec<String>,
    /// How many each prompt gets. The default is 4.
    pub pictures: usize,
    /// Their sampler. The default is the model's own.
    pub method: Option<Method>,
    /// The default is every 100 steps.
    pub interval: Interval,
    /// The share of the pictures that is kept out of training, for the loss. Without any, the loss takes training pictures.
    pub split: f64,
    /// The most samples in the loss. The default is all that are kept out, or else 4.
    pub samples: Option<usize>,
}

/// The time between two validations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interval {
    /// This many steps.
    Steps(u64),
    /// This many epochs, from the end of the first on, as in diffusers.
    Epochs(u64),
}

impl Default for Validation {
    fn default() -> Self {
        Self {
            prompts: Vec::new(),
            pictures: 4,
            method: None,
            interval: Interval::Steps(100),
            split: 0.0,
            samples: None,
        }
    }
}

impl Validation {
    pub(super) fn validate(&self, data: &Data) -> Result<(), PipelineError> {
        match self.interval {
            Interval::Steps(steps) => within("validation_steps", steps, 1..=1_000_000_000)?,
            Interval::Epochs(epochs) => within("validation_epochs", epochs, 1..=1_000_000)?,
        }
        within("num_validation_images", self.pictures, 0..=1000)?;
        within("max_validation_steps", self.samples.unwrap_or(1), 1..=1_000_000)?;
        within("validation_split", self.split, 0.0..=1.0)?;
        if data.is_clip && self.split > 0.0 {
            return refuse("validation_split", "pictures", "one clip");
        }
        Ok(())
    }

    /// Refuses pictures that `pipeline` could not draw, before any step, and returns notes on their prompts.
    pub(super) fn check(&self, pipeline: &Pipeline) -> Result<Vec<String>, PipelineError> {
        let mut notes = Vec::new();
        for prompt in &self.prompts {
            let sampling = self.sampling(pipeline, prompt);
            pipeline.sampler(&sampling)?;
            pipeline.size("validation_prompt", None, 0.1)?;
            notes.extend(
                pipeline.notes_on(&sampling)?.into_iter().map(|note| format!("in validation, {note}")),
            );
        }
        Ok(notes)
    }

    pub(super) fn is_due(&self, done: u64, schedule: &Schedule<'_>) -> bool {
        let is_at_interval = match self.interval {
            Interval::Steps(steps) => done.is_multiple_of(steps),
            Interval::Epochs(epochs) => {
                done.is_multiple_of(schedule.steps_an_epoch)
                    && (done / schedule.steps_an_epoch) % epochs == 1 % epochs
            }
        };
        done == 0 || done == schedule.steps || is_at_interval
    }

    /// The plain loss, always of the same samples, timesteps and noise. It calls `beat` after each forward pass.
    pub(super) fn loss(
        &self,
        pipeline: &Pipeline,
        batches: &Batches<'_>,
        beat: &mut dyn FnMut(),
    ) -> Result<f64, PipelineError> {
        let most = self.samples.unwrap_or(if self.split > 0.0 { usize::MAX } else { USUAL_SAMPLES });
        let (model, mut rng) = (&pipeline.model, Rng::new(batches.tune.seed).fork("validation"));
        let (timesteps, mut losses) = (pipeline.prompter.family.timesteps(model) as f64, Vec::new());
        for sample in batches.subjects.fixed_samples(most) {
            let PromptedClips { latents, prompt, options, .. } =
                batches.stack(vec![sample?], &pipeline.device)?;
            for level in NOISE_LEVELS {
                let loss = model.video_loss_at(
                    latents.clone(),
                    &[(level * timesteps) as usize],
                    &prompt,
                    options,
                    &mut rng,
                )?;
                losses.push(loss.into_scalar::<f64>());
                beat();
            }
        }
        Ok(losses.iter().sum::<f64>() / losses.len() as f64)
    }

    /// Draws the pictures after `done` steps, saves them, and gives each to `show` with its name.
    ///
    /// It returns whether it has drawn all, since an interrupt does not wait for that.
    pub(super) fn draw(
        &self,
        pipeline: &Pipeline,
        tune: &FineTune,
        done: u64,
        beat: &mut dyn FnMut(),
        mut show: impl FnMut(&str, &Frames),
    ) -> Result<bool, PipelineError> {
        let folder = tune.output.join(FOLDER);
        let ending = if pipeline.prompter.family.is_video() { "gif" } else { "png" };
        for (number, prompt) in (1..).zip(&self.prompts) {
            fs::create_dir_all(&folder).map_err(|source| FileError::write(&folder, source))?;
            for index in 0..self.pictures as u64 {
                if tune.interrupt.load(Ordering::Relaxed) {
                    return Ok(false);
                }
                let sampling =
                    Sampling { seed: tune.seed.wrapping_add(index), ..self.sampling(pipeline, prompt) };
                let (frames, name) =
                    (pipeline.sample(&sampling, |_| beat())?, format!("prompt-{number}-{}", index + 1));
                frames.save(&folder.join(format!("step-{done:06}-{name}.{ending}")))?;
                show(&name, &frames);
            }
        }
        Ok(true)
    }

    fn sampling(&self, pipeline: &Pipeline, prompt: &str) -> Sampling {
        let usual = pipeline.usual_sampling(prompt);
        Sampling { steps: SAMPLER_STEPS, method: self.method.or(usual.method), ..usual }
    }
}
