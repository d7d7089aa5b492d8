//! The way from noise to a sample.

use burn::tensor::Tensor;
use gradzoo_ops::files::FileError;
use serde::Deserialize;
use serde_json::json;

use crate::NoiseSchedule;
use crate::settings::Flag;

/// A deterministic sampler with a fixed number of steps. It never clips or thresholds the latents.
///
/// It follows the schedule's `timestep_spacing`, `steps_offset` and `set_alpha_to_one`, with diffusers' defaults.
#[derive(Clone, Debug)]
pub struct Sampler {
    first_deviation: f64,
    steps: Vec<Step>,
}

/// In both samplers the next state is a weighted sum of this one and the model's output.
#[derive(Clone, Copy, Debug)]
struct Step {
    timestep: f64,
    input_scale: f64,
    of_state: f64,
    of_output: f64,
}

/// The keys of a scheduler's config that only sampling reads.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Keys {
    #[serde(rename = "_class_name")]
    class: String,
    timestep_spacing: Option<Spacing>,
    steps_offset: u32,
    set_alpha_to_one: Option<Flag>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Spacing {
    Leading,
    Trailing,
    Linspace,
}

impl Sampler {
    /// Euler if the schedule's file names a sampler of that family, and otherwise DDIM.
    pub fn usual(schedule: &NoiseSchedule, steps: usize) -> Result<Self, FileError> {
        let Keys { class, .. } = schedule.json.parse()?;
        if class.starts_with("Euler") { Self::euler(schedule, steps) } else { Self::ddim(schedule, steps) }
    }

    /// DDIM, with eta 0.
    pub fn ddim(schedule: &NoiseSchedule, steps: usize) -> Result<Self, FileError> {
        let (timesteps, _) = spaced(schedule, steps, Spacing::Leading)?;
        let ends_clean = schedule.json.parse::<Keys>()?.set_alpha_to_one.is_none_or(|flag| flag.0);
        let step = |timestep: f64| {
            let index = timestep.round_ties_even() as usize;
            let next = index.checked_sub(schedule.timesteps() / steps).or((!ends_clean).then_some(0));
            let deviations = |left: f64| (left.sqrt(), (1.0 - left).sqrt());
            let (signal, noise) = deviations(schedule.signal[index]);
            let (next_signal, next_noise) = deviations(next.map_or(1.0, |next| schedule.signal[next]));
            let (of_state, of_output) = if schedule.predicts_velocity() {
                (next_signal * signal + next_noise * noise, next_noise * signal - next_signal * noise)
            } else {
                (next_signal / signal, next_noise - next_signal * noise / signal)
            };
            Step { timestep: index as f64, input_scale: 1.0, of_state, of_output }
        };
        let steps = Vec::from_iter(timesteps.into_iter().map(step));
        if !steps[0].of_state.is_finite() {
            return Err(schedule
                .json
                .refuse("prediction_type", "\"v_prediction\", since the first step has no signal"));
        }
        Ok(Self { first_deviation: 1.0, steps })
    }

    /// Euler's method, without added noise.
    pub fn euler(schedule: &NoiseSchedule, steps: usize) -> Result<Self, FileError> {
        schedule.json.only_as_in(&json!({
            "use_karras_sigmas": false, "use_exponential_sigmas": false, "use_beta_sigmas": false,
            "interpolation_type": "linear",
        }))?;
        let (timesteps, is_leading) = spaced(schedule, steps, Spacing::Linspace)?;
        // The floor is diffusers', and keeps the first sigma of a schedule without signal finite.
        let at = |index: f64| (schedule.signal[index as usize].max(2f64.powi(-24)).recip() - 1.0).sqrt();
        let sigma = |&time: &f64| at(time.floor()) + time.fract() * (at(time.ceil()) - at(time.floor()));
        let sigmas = Vec::from_iter(timesteps.iter().map(sigma).chain([0.0]));
        let step = |(&timestep, pair): (&f64, &[f64])| {
            let (sigma, change, total) = (pair[0], pair[1] - pair[0], pair[0].hypot(1.0));
            let (of_state, of_output) = if schedule.predicts_velocity() {
                (1.0 + change * sigma / total.powi(2), change / total)
            } else {
                (1.0, change)
            };
            Step { timestep, input_scale: total.recip(), of_state, of_output }
        };
        let first_deviation = if is_leading { sigmas[0].hypot(1.0) } else { sigmas[0] };
        Ok(Self { first_deviation, steps: timesteps.iter().zip(sigmas.windows(2)).map(step).collect() })
    }

    /// Turns `noise` of deviation 1 into a sample. `predict` is the model: it gets its input and the timestep.
    pub fn run<const D: usize, E>(
        &self,
        noise: Tensor<D>,
        mut predict: impl FnMut(Tensor<D>, f32) -> Result<Tensor<D>, E>,
    ) -> Result<Tensor<D>, E> {
        self.steps.iter().try_fold(noise * self.first_deviation, |state, step| {
            let output = predict(state.clone() * step.input_scale, step.timestep as f32)?;
            Ok(state * step.of_state + output * step.of_output)
        })
    }
}

/// The timesteps, the noisiest first, and whether their spacing is `leading`.
fn spaced(schedule: &NoiseSchedule, steps: usize, usual: Spacing) -> Result<(Vec<f64>, bool), FileError> {
    let (json, all) = (&schedule.json, schedule.timesteps());
    let keys: Keys = json.parse()?;
    let spacing = keys.timestep_spacing.unwrap_or(usual);
    let timestep = |index: usize| match spacing {
        Spacing::Leading => (index * (all / steps)) as f64 + f64::from(keys.steps_offset),
        Spacing::Trailing => ((index + 1) as f64 * all as f64 / steps as f64).round_ties_even() - 1.0,
        Spacing::Linspace => (index * (all - 1)) as f64 / (steps - 1).max(1) as f64,
    };
    if !(1..=all).contains(&steps) || timestep(steps - 1) >= all as f64 {
        return Err(FileError::value(
            json.path(),
            "num_inference_steps",
            format!("at least 1, and few enough for its {all} timesteps"),
            steps,
        ));
    }
    Ok(((0..steps).rev().map(timestep).collect(), spacing == Spacing::Leading))
}
