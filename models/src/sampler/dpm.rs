//! DPM-Solver++ (2M).

use gradzoo_ops::files::FileError;
use serde::Deserialize;
use serde_json::{Value, json};

use super::mix::{Step, state};
use super::plan::{FinalSigma, Level, Plan, Spacing, trailing};

/// With fewer steps than this, `lower_order_final` makes the last one of the first order.
const FEW_STEPS: usize = 15;

#[derive(Deserialize)]
struct Keys {
    solver_order: Option<usize>,
    lambda_min_clipped: Option<f64>,
}

pub(super) fn dpm_solver(plan: &Plan<'_>) -> Result<Vec<Step>, FileError> {
    refuse_variants(plan)?;
    let keys: Keys = plan.schedule.json.parse()?;
    let (timesteps, mut sigmas): (Vec<f64>, Vec<f64>);
    if plan.keys.use_karras_sigmas.0 {
        sigmas = plan.karras_sigmas(plan.sigma((plan.schedule.timesteps() - 1) as f64), plan.sigma(0.0));
        timesteps = sigmas.iter().map(|&sigma| plan.timestep_of(sigma).round_ties_even()).collect();
    } else {
        timesteps = spaced(plan, keys.lambda_min_clipped.unwrap_or(f64::NEG_INFINITY))?;
        sigmas = timesteps.iter().map(|&timestep| plan.sigma(timestep)).collect();
    }
    sigmas.push(plan.final_sigma());
    let ends_in_first_order = plan.keys.final_sigmas_type == FinalSigma::Zero
        || plan.flag("euler_at_final", false)?
        || (plan.flag("lower_order_final", true)? && plan.steps < FEW_STEPS);

    let clean = |step: usize| plan.clean(step, Level::of_sigma(sigmas[step]));
    let mut steps = Vec::new();
    for (step, &timestep) in timesteps.iter().enumerate() {
        let (from, to) = (sigmas[step], sigmas[step + 1]);
        let is_first_order =
            step == 0 || keys.solver_order == Some(1) || (step + 1 == plan.steps && ends_in_first_order);
        let mut estimate = clean(step);
        if !is_first_order {
            // On to the middle of the step, in the logarithm of sigma.
            let reach = 0.5 * (from / to).ln() / (sigmas[step - 1] / from).ln();
            estimate = estimate + (clean(step) - clean(step - 1)) * reach;
        }
        let (now, next) = (Level::of_sigma(from), Level::of_sigma(to));
        let next = state(step) * (next.noise / now.noise) + estimate * (next.signal * (1.0 - to / from));
        steps.push(Step::new(timestep, next));
    }
    Ok(steps)
}

fn refuse_variants(plan: &Plan<'_>) -> Result<(), FileError> {
    let json = &plan.schedule.json;
    json.only_as_in(&json!({
        "thresholding": false, "use_exponential_sigmas": false, "use_beta_sigmas": false, "use_lu_lambdas": false,
    }))?;
    // As in diffusers, the names that DEIS and UniPC have for these stand for the usual ones.
    json.only("algorithm_type", &[json!("dpmsolver++"), json!("deis")])?;
    json.only("solver_type", &["midpoint", "logrho", "bh1", "bh2"].map(Value::from))?;
    json.only("solver_order", &[json!(2), json!(1)])?;
    json.only("variance_type", &[Value::Null, json!("fixed_small")])
}

/// It spaces one timestep more than the other samplers, and leaves the cleanest out.
fn spaced(plan: &Plan<'_>, least_lambda: f64) -> Result<Vec<f64>, FileError> {
    let (all, steps) = (plan.schedule.timesteps(), plan.steps);
    let end = (0..all).take_while(|&timestep| -plan.sigma(timestep as f64).ln() >= least_lambda).count();
    let timestep = |taken: usize| match plan.spacing(Spacing::Linspace) {
        Spacing::Linspace => ((steps - taken) as f64 * ((end as f64 - 1.0) / steps as f64)).round_ties_even(),
        Spacing::Leading => {
            ((steps - taken) * (end / (steps + 1))) as f64 + f64::from(plan.keys.steps_offset)
        }
        Spacing::Trailing => trailing(end, all as f64 / steps as f64, taken),
    };
    plan.checked((0..steps).map(timestep).collect())
}
