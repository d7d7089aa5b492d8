//! What the samplers share: the keys of a scheduler's config, the timesteps, and the noise at each.

use gradzoo_ops::files::FileError;
use serde::Deserialize;
use serde_json::json;

use super::mix::{Mix, Step, Term, output, state};
use crate::NoiseSchedule;
use crate::settings::Flag;

/// The keys that only sampling reads, with the defaults that all of diffusers' schedulers agree on.
#[derive(Deserialize)]
#[serde(default)]
pub(super) struct Keys {
    timestep_spacing: Option<Spacing>,
    pub(super) steps_offset: u32,
    pub(super) use_karras_sigmas: Flag,
    sigma_min: Option<f64>,
    sigma_max: Option<f64>,
    pub(super) final_sigmas_type: FinalSigma,
    clip_sample_range: f64,
}

impl Default for Keys {
    fn default() -> Self {
        Self {
            timestep_spacing: None,
            steps_offset: 0,
            use_karras_sigmas: Flag(false),
            sigma_min: None,
            sigma_max: None,
            final_sigmas_type: FinalSigma::Zero,
            clip_sample_range: 1.0,
        }
    }
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(super) enum Spacing {
    Leading,
    Trailing,
    Linspace,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(super) enum FinalSigma {
    Zero,
    SigmaMin,
}

/// The deviations of the signal and of the noise in a latent.
#[derive(Clone, Copy)]
pub(super) struct Level {
    pub(super) signal: f64,
    pub(super) noise: f64,
}

impl Level {
    pub(super) const CLEAN: Self = Self { signal: 1.0, noise: 0.0 };

    /// The one with this ratio of noise to signal.
    pub(super) fn of_sigma(sigma: f64) -> Self {
        Self { signal: sigma.hypot(1.0).recip(), noise: sigma / sigma.hypot(1.0) }
    }
}

/// A schedule, and the number of steps to take through it.
pub(super) struct Plan<'a> {
    pub(super) schedule: &'a NoiseSchedule,
    pub(super) keys: Keys,
    pub(super) steps: usize,
}

impl<'a> Plan<'a> {
    pub(super) fn new(schedule: &'a NoiseSchedule, steps: usize) -> Result<Self, FileError> {
        let plan = Self { schedule, keys: schedule.json.parse()?, steps };
        if !(1..=schedule.timesteps()).contains(&steps) {
            return Err(plan.too_many_steps());
        }
        Ok(plan)
    }

    pub(super) fn refuse_steps(&self, expected: &str) -> FileError {
        FileError::value(self.schedule.json.path(), "num_inference_steps", expected, self.steps)
    }

    pub(super) fn too_many_steps(&self) -> FileError {
        self.refuse_steps(&format!(
            "at least 1, and few enough for its {} timesteps",
            self.schedule.timesteps()
        ))
    }

    /// A key that is true or false, with the `default` of the sampler that reads it.
    pub(super) fn flag(&self, key: &str, default: bool) -> Result<bool, FileError> {
        let json = &self.schedule.json;
        if !json.keys().contains_key(key) {
            return Ok(default);
        }
        Ok(json.get(key, "true or false")? == Some(true))
    }

    pub(super) fn spacing(&self, usual: Spacing) -> Spacing {
        self.keys.timestep_spacing.unwrap_or(usual)
    }

    /// The timesteps, the noisiest first. Evenly spaced ones need not be whole.
    pub(super) fn timesteps(&self, usual: Spacing) -> Result<Vec<f64>, FileError> {
        let (all, steps) = (self.schedule.timesteps(), self.steps);
        let timestep = |taken: usize| {
            let left = steps - 1 - taken;
            match self.spacing(usual) {
                Spacing::Leading => (left * (all / steps)) as f64 + f64::from(self.keys.steps_offset),
                Spacing::Trailing => trailing(all, all as f64 / steps as f64, taken),
                Spacing::Linspace => left as f64 * ((all - 1) as f64 / (steps - 1).max(1) as f64),
            }
        };
        self.checked((0..steps).map(timestep).collect())
    }

    /// The same, rounded.
    pub(super) fn whole_timesteps(&self) -> Result<Vec<usize>, FileError> {
        let timesteps = self.timesteps(Spacing::Leading)?;
        Ok(timesteps.into_iter().map(|timestep| timestep.round_ties_even() as usize).collect())
    }

    pub(super) fn checked(&self, timesteps: Vec<f64>) -> Result<Vec<f64>, FileError> {
        let range = 0.0..self.schedule.timesteps() as f64 - 0.5;
        if timesteps.iter().all(|timestep| range.contains(timestep)) {
            Ok(timesteps)
        } else {
            Err(self.too_many_steps())
        }
    }

    pub(super) fn level(&self, timestep: usize) -> Level {
        let left = self.schedule.signal[timestep];
        Level { signal: left.sqrt(), noise: (1.0 - left).sqrt() }
    }

    /// The ratio of noise to signal at a timestep, which may lie between two.
    pub(super) fn sigma(&self, timestep: f64) -> f64 {
        let last = self.schedule.timesteps() - 1;
        // The floor is diffusers', and keeps the first sigma of a schedule without signal finite.
        let at = |index: f64| {
            (self.schedule.signal[last.min(index as usize)].max(2f64.powi(-24)).recip() - 1.0).sqrt()
        };
        at(timestep.floor()) + timestep.fract() * (at(timestep.ceil()) - at(timestep.floor()))
    }

    /// The sigma after the last step.
    pub(super) fn final_sigma(&self) -> f64 {
        match self.keys.final_sigmas_type {
            FinalSigma::Zero => 0.0,
            FinalSigma::SigmaMin => self.sigma(0.0),
        }
    }

    /// The sigmas of Karras et al. from `most` down to `least`, or between the config's own bounds.
    pub(super) fn karras_sigmas(&self, most: f64, least: f64) -> Vec<f64> {
        const RHO: f64 = 7.0;
        let first = self.keys.sigma_max.unwrap_or(most).powf(RHO.recip());
        let last = self.keys.sigma_min.unwrap_or(least).powf(RHO.recip());
        let share = |step: usize| step as f64 / (self.steps - 1).max(1) as f64;
        (0..self.steps).map(|step| (first + share(step) * (last - first)).powf(RHO)).collect()
    }

    /// The timestep that has this `sigma`. Between two, it goes by the logarithms.
    pub(super) fn timestep_of(&self, sigma: f64) -> f64 {
        let above = self.schedule.signal.partition_point(|left| (left.recip() - 1.0).sqrt() <= sigma);
        let below = above.saturating_sub(1).min(self.schedule.timesteps() - 2) as f64;
        let (low, high) = (self.sigma(below).ln(), self.sigma(below + 1.0).ln());
        below + ((sigma.ln() - low) / (high - low)).clamp(0.0, 1.0)
    }

    /// The clean latent, as the model's output in this `step` has it.
    pub(super) fn clean(&self, step: usize, level: Level) -> Mix {
        if self.schedule.predicts_velocity() {
            state(step) * level.signal - output(step) * level.noise
        } else {
            (state(step) - output(step) * level.noise) * level.signal.recip()
        }
    }

    /// The noise in the `latent`, as the model's `output` has it.
    pub(super) fn noise_in(&self, latent: Mix, output: Mix, level: Level) -> Mix {
        if self.schedule.predicts_velocity() { output * level.signal + latent * level.noise } else { output }
    }

    /// The step whose `next` latent follows from the `clean` one, which is first clipped if the config says so.
    pub(super) fn clipping_step(
        &self,
        timestep: usize,
        clean: Mix,
        next: impl FnOnce(Mix) -> Mix,
    ) -> Result<Step, FileError> {
        self.schedule.json.only("thresholding", &[json!(false)])?;
        // A config for another sampler does not ask for clipping by leaving the key out.
        let clips_by_default = self.schedule.json.keys().contains_key("_class_name")
            && ["DDIM", "DDPM"].contains(&self.schedule.scheduler());
        if !self.flag("clip_sample", clips_by_default)? {
            return Ok(Step::new(timestep as f64, next(clean)));
        }
        if self.keys.clip_sample_range <= 0.0 {
            return Err(self.schedule.json.refuse("clip_sample_range", "a positive number"));
        }
        let step = Step::new(timestep as f64, next(Term::Clipped.into()));
        Ok(Step { clipped: Some((clean, self.keys.clip_sample_range)), ..step })
    }
}

/// The timestep that is reached from the `end` in `taken` strides.
pub(super) fn trailing(end: usize, stride: f64, taken: usize) -> f64 {
    // NumPy's `arange` measures its stride again, which decides the ties.
    let stride = end as f64 - (end as f64 - stride);
    (end as f64 - taken as f64 * stride).round_ties_even() - 1.0
}
