//! DDIM with eta 0, its inversion, and DDPM, which adds noise in each step.

use gradzoo_ops::files::FileError;
use serde_json::json;

use super::mix::{Mix, Step, noise, output, state};
use super::plan::{Level, Plan};

pub(super) fn ddim(plan: &Plan<'_>) -> Result<Vec<Step>, FileError> {
    let mut steps = Vec::new();
    for (step, timestep) in plan.whole_timesteps()?.into_iter().enumerate() {
        let (now, next) = (plan.level(timestep), level_below(plan, timestep)?);
        let noise = plan.noise_in(state(step), output(step), now);
        steps.push(plan.clipping_step(timestep, plan.clean(step, now), |clean| {
            clean * next.signal + noise * next.noise
        })?);
    }
    Ok(steps)
}

/// DDIM's steps from the last to the first. The model is told the timestep that a step goes to, and nothing is clipped.
pub(super) fn inverse(plan: &Plan<'_>) -> Result<Vec<Step>, FileError> {
    let mut steps = Vec::new();
    for (step, timestep) in plan.whole_timesteps()?.into_iter().rev().enumerate() {
        let (now, next) = (level_below(plan, timestep)?, plan.level(timestep));
        let noise = plan.noise_in(state(step), output(step), now);
        steps.push(Step::new(timestep as f64, plan.clean(step, now) * next.signal + noise * next.noise));
    }
    Ok(steps)
}

/// Where DDIM's step from this `timestep` ends.
fn level_below(plan: &Plan<'_>, timestep: usize) -> Result<Level, FileError> {
    let end = if plan.flag("set_alpha_to_one", true)? { Level::CLEAN } else { plan.level(0) };
    let stride = plan.schedule.timesteps() / plan.steps;
    Ok(timestep.checked_sub(stride).map_or(end, |below| plan.level(below)))
}

pub(super) fn ddpm(plan: &Plan<'_>) -> Result<Vec<Step>, FileError> {
    if plan.schedule.scheduler() == "DDPM" {
        plan.schedule.json.only("variance_type", &[json!("fixed_small")])?;
    }
    let (timesteps, mut steps) = (plan.whole_timesteps()?, Vec::new());
    for (step, &timestep) in timesteps.iter().enumerate() {
        let (now, next) =
            (plan.level(timestep), timesteps.get(step + 1).map_or(Level::CLEAN, |&next| plan.level(next)));
        let kept = now.signal / next.signal;
        let (beta, noise_ratio) = (1.0 - kept.powi(2), (next.noise / now.noise).powi(2));
        let posterior = |clean: Mix| {
            let mean = clean * (next.signal * beta / now.noise.powi(2)) + state(step) * (kept * noise_ratio);
            if timestep > 0 { mean + noise() * (noise_ratio * beta).sqrt() } else { mean }
        };
        steps.push(plan.clipping_step(timestep, plan.clean(step, now), posterior)?);
    }
    Ok(steps)
}
