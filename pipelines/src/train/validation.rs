//! Pictures and a loss on fixed samples, during a run. Neither changes the run.

use std::fs;
use std::sync::atomic::Ordering;

use gradzoo_ops::files::FileError;

use super::FineTune;
use super::logs::Logs;
use super::schedule::Schedule;
use crate::error::{refuse, within};
use crate::{Data, Frames, Method, Pipeline, PipelineError, Sampling};

const FOLDER: &str = "validation";
/// That of diffusers' DreamBooth scripts.
pub(super) const SAMPLER_STEPS: usize = 25;
/// Each sample is noised to these shares of the timesteps.
const NOISE_LEVELS: [f64; 4] = [0.2, 0.4, 0.6, 0.8];
const USUAL_SAMPLES: usize = 4;

/// What a run shows of itself at intervals and at its end. With an EMA, it shows that.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Validation {
    /// What the pictures show. Without any there is only the loss.
    pub prompts: Vec<String>,
    /// How many each prompt gets. The default is 4. Tune-A-Video makes one edit for each, and Hallo this many clips.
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
        if let Some(method) = self.method.filter(|&method| data.is_clip && method != Method::Ddim) {
            return refuse(
                "validation_scheduler",
                "DDIM, which alone undoes an inversion",
                format!("{method:?}"),
            );
        }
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
            // An edit has the size of its clip.
            if !pipeline.prompter.family.is_video() {
                pipeline.size("validation_prompt", None, sampling.rows(1))?;
            }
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

    /// How many samples the loss takes at most.
    pub(super) fn most_samples(&self) -> usize {
        self.samples.unwrap_or(if self.split > 0.0 { usize::MAX } else { USUAL_SAMPLES })
    }

    /// Those at which the loss takes each sample, out of `all`.
    pub(super) fn timesteps(all: usize) -> [usize; 4] {
        NOISE_LEVELS.map(|level| (level * all as f64) as usize)
    }

    pub(super) fn sampling(&self, pipeline: &Pipeline, prompt: &str) -> Sampling {
        let mut sampling = pipeline.usual_sampling(prompt);
        (sampling.steps, sampling.method) = (SAMPLER_STEPS, self.method.or(sampling.method));
        sampling
    }
}

/// Where the samples after one step go.
pub(super) struct Gallery<'a> {
    tune: &'a FineTune,
    logs: &'a mut Logs,
    done: u64,
    beat: &'a mut dyn FnMut(),
    /// Whether some are missing, since an interrupt does not wait for them.
    pub(super) is_cut_short: bool,
}

impl<'a> Gallery<'a> {
    pub(super) fn new(tune: &'a FineTune, logs: &'a mut Logs, done: u64, beat: &'a mut dyn FnMut()) -> Self {
        Self { tune, logs, done, beat, is_cut_short: false }
    }

    /// Tells the other ranks that this one is still at work.
    pub(super) fn beat(&mut self) {
        (self.beat)();
    }

    /// Ask it before each sample.
    pub(super) fn is_interrupted(&mut self) -> bool {
        self.is_cut_short = self.tune.interrupt.load(Ordering::Relaxed);
        self.is_cut_short
    }

    /// Saves a picture, or a clip with this `rate` of frames, and logs it.
    pub(super) fn add(&mut self, name: &str, frames: &Frames, rate: Option<u32>) -> Result<(), FileError> {
        let folder = self.tune.output.join(FOLDER);
        fs::create_dir_all(&folder).map_err(|source| FileError::write(&folder, source))?;
        let path = folder.join(format!("step-{:06}-{name}", self.done));
        match rate {
            Some(rate) => frames.save_at(&path.with_extension("gif"), rate)?,
            None => frames.save(&path.with_extension("png"))?,
        }
        self.logs.picture(self.done, name, frames);
        Ok(())
    }
}
