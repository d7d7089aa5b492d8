//! The way from noise to a sample.

mod ddim;
mod dpm;
mod euler;
mod lcm;
mod mix;
mod plan;
mod pndm;

use std::collections::HashMap;

use burn::tensor::Tensor;
use gradzoo_ops::files::FileError;
use gradzoo_ops::{Rng, cast};
use mix::{Mix, Step, Term};
use plan::Plan;

use crate::NoiseSchedule;

/// How many steps back a sampler looks at most, as PNDM does after its Runge-Kutta steps.
const MEMORY: usize = 12;

/// A kind of sampler. Each is diffusers' scheduler of that name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// DDIM, with eta 0.
    Ddim,
    /// DDPM, which adds noise in each step.
    Ddpm,
    /// PNDM.
    Pndm,
    /// Euler's method, without added noise.
    Euler,
    /// Euler's method, with added noise.
    EulerAncestral,
    /// DPM-Solver++ (2M).
    DpmSolver,
    /// That of latent consistency models.
    Lcm,
}

impl Method {
    /// The one that the schedule's file names. Any other scheduler is refused.
    pub fn of(schedule: &NoiseSchedule) -> Result<Self, FileError> {
        Ok(match schedule.scheduler() {
            "DDIM" => Self::Ddim,
            "DDPM" => Self::Ddpm,
            "PNDM" => Self::Pndm,
            "EulerDiscrete" => Self::Euler,
            "EulerAncestralDiscrete" => Self::EulerAncestral,
            "DPMSolverMultistep" => Self::DpmSolver,
            "LCM" => Self::Lcm,
            _ => {
                let expected = "DDIM, DDPM, PNDM, Euler, Euler ancestral, DPM-Solver++ or LCM, or a --sampler in its place";
                return Err(schedule.json.refuse("_class_name", expected));
            }
        })
    }

    /// Whether it follows [`use_karras_sigmas`](NoiseSchedule::with_karras_sigmas).
    pub fn takes_karras_sigmas(self) -> bool {
        matches!(self, Self::Euler | Self::DpmSolver)
    }
}

/// A sampler with a fixed number of steps.
///
/// Each key of the schedule's config that diffusers' scheduler reads is followed, with its default, or refused.
#[derive(Clone, Debug)]
pub struct Sampler {
    first_deviation: f64,
    steps: Vec<Step>,
}

impl Sampler {
    /// One of this `method`, whatever scheduler the schedule's file names.
    pub fn new(method: Method, schedule: &NoiseSchedule, steps: usize) -> Result<Self, FileError> {
        let plan = Plan::new(schedule, steps)?;
        let (first_deviation, steps) = match method {
            Method::Ddim => (1.0, ddim::ddim(&plan)?),
            Method::Ddpm => (1.0, ddim::ddpm(&plan)?),
            Method::Pndm => (1.0, pndm::pndm(&plan)?),
            Method::Euler => euler::plain(&plan)?,
            Method::EulerAncestral => euler::ancestral(&plan)?,
            Method::DpmSolver => (1.0, dpm::dpm_solver(&plan)?),
            Method::Lcm => (1.0, lcm::lcm(&plan)?),
        };
        let is_finite = |step: &Step| {
            let mut mixes = step.clipped.iter().map(|(estimate, _)| estimate).chain([&step.next]);
            mixes.all(|mix| mix.0.iter().all(|(_, weight)| weight.is_finite()))
        };
        if !is_finite(&steps[0]) && !schedule.predicts_velocity() && schedule.signal.contains(&0.0) {
            return Err(schedule
                .json
                .refuse("prediction_type", "\"v_prediction\", since the first step has no signal"));
        }
        if !steps.iter().all(is_finite) {
            return Err(plan.refuse_steps("a number that gives each step less noise than the one before"));
        }
        Ok(Self { first_deviation, steps })
    }

    /// The one that the schedule's file [names](Method::of).
    pub fn usual(schedule: &NoiseSchedule, steps: usize) -> Result<Self, FileError> {
        Self::new(Method::of(schedule)?, schedule, steps)
    }

    /// DDIM, with eta 0.
    pub fn ddim(schedule: &NoiseSchedule, steps: usize) -> Result<Self, FileError> {
        Self::new(Method::Ddim, schedule, steps)
    }

    /// DDIM inversion. Its [`run`](Self::run) takes a clean sample, and returns the noise of which [DDIM](Self::ddim)
    /// makes about that sample. It is diffusers' `DDIMInverseScheduler`, and follows the schedule's prediction type.
    pub fn ddim_inversion(schedule: &NoiseSchedule, steps: usize) -> Result<Self, FileError> {
        // What cannot be sampled from is not worth inverting to.
        Self::ddim(schedule, steps)?;
        Ok(Self { first_deviation: 1.0, steps: ddim::inverse(&Plan::new(schedule, steps)?)? })
    }

    /// Euler's method, without added noise.
    pub fn euler(schedule: &NoiseSchedule, steps: usize) -> Result<Self, FileError> {
        Self::new(Method::Euler, schedule, steps)
    }

    /// How often it calls the model. PNDM does so more often than it has steps.
    pub fn calls(&self) -> usize {
        self.steps.len()
    }

    /// Turns `noise` of deviation 1 into a sample of its shape. `predict` is the model: it gets its input and the
    /// timestep. The noise that a sampler adds on the way is the same every time.
    pub fn run<const D: usize, E>(
        &self,
        noise: Tensor<D>,
        predict: impl FnMut(Tensor<D>, f32) -> Result<Tensor<D>, E>,
    ) -> Result<Tensor<D>, E> {
        let (mut rng, shape, device, dtype) =
            (Rng::new(0).fork("sampler"), noise.dims(), noise.device(), noise.dtype());
        self.run_with(noise, || cast(rng.normal(&shape, 1.0, &device).into_ranked(), dtype), predict)
    }

    /// Like [`run`](Self::run), with the noise on the way from `draw`.
    pub fn run_with<const D: usize, E>(
        &self,
        noise: Tensor<D>,
        mut draw: impl FnMut() -> Tensor<D>,
        mut predict: impl FnMut(Tensor<D>, f32) -> Result<Tensor<D>, E>,
    ) -> Result<Tensor<D>, E> {
        let (mut latent, mut seen) = (noise * self.first_deviation, HashMap::new());
        for (number, step) in self.steps.iter().enumerate() {
            let output = predict(latent.clone() * step.input_scale, step.timestep as f32)?;
            seen.retain(|&earlier, _| earlier + MEMORY >= number);
            seen.insert(number, (latent.clone(), output));
            let mut sum = |mix: &Mix, clipped: Option<&Tensor<D>>| {
                let mut sum = latent.zeros_like();
                for &(term, weight) in &mix.0 {
                    let value = match term {
                        Term::State(step) => seen[&step].0.clone(),
                        Term::Output(step) => seen[&step].1.clone(),
                        Term::Clipped => clipped.expect("a step that uses an estimate has one").clone(),
                        Term::Noise => draw(),
                    };
                    sum = sum + value * weight;
                }
                sum
            };
            let clipped =
                step.clipped.as_ref().map(|(estimate, most)| sum(estimate, None).clamp(-most, *most));
            latent = sum(&step.next, clipped.as_ref());
        }
        Ok(latent)
    }
}
