//! The sampler of latent consistency models. Each step goes to a clean latent, which is noised again for the next.

use gradzoo_ops::files::FileError;
use serde::Deserialize;

use super::mix::{Mix, Step, noise, state};
use super::plan::Plan;
use crate::settings::Width;

/// The deviation of the data, as the boundary condition assumes it.
const DATA_DEVIATION: f64 = 0.5;

#[derive(Deserialize)]
#[serde(default)]
struct Keys {
    original_inference_steps: Width,
    timestep_scaling: f64,
}

impl Default for Keys {
    fn default() -> Self {
        Self { original_inference_steps: Width::of::<50>(), timestep_scaling: 10.0 }
    }
}

pub(super) fn lcm(plan: &Plan<'_>) -> Result<Vec<Step>, FileError> {
    let keys: Keys = plan.schedule.json.parse()?;
    let (all, distilled) = (plan.schedule.timesteps(), keys.original_inference_steps.0);
    if distilled > all {
        return Err(plan
            .schedule
            .json
            .refuse("original_inference_steps", format!("at most its {all} timesteps")));
    }
    if plan.steps > distilled {
        return Err(plan.refuse_steps(&format!("at most the {distilled} that the model was distilled on")));
    }
    let timestep = |taken: usize| {
        let skipped = (taken as f64 * (distilled as f64 / plan.steps as f64)) as usize;
        (distilled - skipped) * (all / distilled) - 1
    };
    let mut steps = Vec::new();
    for step in 0..plan.steps {
        let scaled = timestep(step) as f64 * keys.timestep_scaling;
        let total = scaled.hypot(DATA_DEVIATION);
        let next = |clean: Mix| {
            let denoised = clean * (scaled / total) + state(step) * (DATA_DEVIATION / total).powi(2);
            if step + 1 == plan.steps {
                return denoised;
            }
            let level = plan.level(timestep(step + 1));
            denoised * level.signal + noise() * level.noise
        };
        steps.push(plan.clipping_step(timestep(step), plan.clean(step, plan.level(timestep(step))), next)?);
    }
    Ok(steps)
}
