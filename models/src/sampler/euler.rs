//! Euler's method, plain and ancestral. Its latent is the clean one plus sigma times the noise.

use gradzoo_ops::files::FileError;
use serde_json::json;

use super::mix::{Mix, Step, noise, output, state};
use super::plan::{Level, Plan, Spacing};

/// The deviation of the first latent, and the steps.
type Run = (f64, Vec<Step>);

pub(super) fn plain(plan: &Plan<'_>) -> Result<Run, FileError> {
    let json = &plan.schedule.json;
    json.only_as_in(
        &json!({"use_exponential_sigmas": false, "use_beta_sigmas": false, "interpolation_type": "linear"}),
    )?;
    if plan.schedule.predicts_velocity() {
        json.only("timestep_type", &[json!("discrete")])?;
    }
    let mut timesteps = plan.timesteps(Spacing::Linspace)?;
    let mut sigmas: Vec<_> = timesteps.iter().map(|&timestep| plan.sigma(timestep)).collect();
    if plan.keys.use_karras_sigmas.0 {
        sigmas = plan.karras_sigmas(sigmas[0], sigmas[plan.steps - 1]);
        timesteps = sigmas.iter().map(|&sigma| plan.timestep_of(sigma)).collect();
    }
    sigmas.push(plan.final_sigma());
    Ok(run(plan, &timesteps, &sigmas, |slope, from, to| slope * (to - from)))
}

pub(super) fn ancestral(plan: &Plan<'_>) -> Result<Run, FileError> {
    let timesteps = plan.timesteps(Spacing::Linspace)?;
    let sigmas: Vec<_> = timesteps.iter().map(|&timestep| plan.sigma(timestep)).chain([0.0]).collect();
    Ok(run(plan, &timesteps, &sigmas, |slope, from, to| {
        // It goes further down, and new noise brings it back up.
        let down = to * to / from;
        slope * (down - from) + noise() * (to * to - down * down).sqrt()
    }))
}

/// `change` gets the slope, and the sigmas before and after a step.
fn run(plan: &Plan<'_>, timesteps: &[f64], sigmas: &[f64], change: fn(Mix, f64, f64) -> Mix) -> Run {
    let mut steps = Vec::new();
    for (step, &timestep) in timesteps.iter().enumerate() {
        let level = Level::of_sigma(sigmas[step]);
        let slope = plan.noise_in(state(step) * level.signal, output(step), level);
        let next = state(step) + change(slope, sigmas[step], sigmas[step + 1]);
        steps.push(Step { input_scale: level.signal, ..Step::new(timestep, next) });
    }
    let is_leading = plan.spacing(Spacing::Linspace) == Spacing::Leading;
    (if is_leading { sigmas[0].hypot(1.0) } else { sigmas[0] }, steps)
}
