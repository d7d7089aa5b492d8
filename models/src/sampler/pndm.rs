//! PNDM: a linear multistep method, which starts with Runge-Kutta steps unless `skip_prk_steps` is set.

use gradzoo_ops::files::FileError;

use super::mix::{Mix, Step, output, state};
use super::plan::{Level, Plan};

/// The weights of the latest outputs in Adams-Bashforth methods of the orders 1 to 4.
const ADAMS: [&[f64]; 4] = [
    &[1.0],
    &[3.0 / 2.0, -1.0 / 2.0],
    &[23.0 / 12.0, -16.0 / 12.0, 5.0 / 12.0],
    &[55.0 / 24.0, -59.0 / 24.0, 37.0 / 24.0, -9.0 / 24.0],
];

struct Pndm<'a> {
    plan: &'a Plan<'a>,
    /// Where a step below timestep 0 ends.
    end: Level,
    stride: usize,
    steps: Vec<Step>,
    /// The steps whose outputs the multistep method uses.
    kept: Vec<usize>,
}

pub(super) fn pndm(plan: &Plan<'_>) -> Result<Vec<Step>, FileError> {
    // diffusers' PNDM would ignore it, and sample on another schedule than the model has learnt.
    if plan.flag("rescale_betas_zero_snr", false)? {
        let expected =
            "false, and no `ztsnr` mark in the model, for PNDM; `--sampler euler` and `ddim` follow both";
        return Err(plan.schedule.json.refuse("rescale_betas_zero_snr", expected));
    }
    let end = if plan.flag("set_alpha_to_one", false)? { Level::CLEAN } else { plan.level(0) };
    let stride = plan.schedule.timesteps() / plan.steps;
    let (timesteps, mut run) =
        (plan.whole_timesteps()?, Pndm { plan, end, stride, steps: Vec::new(), kept: Vec::new() });
    let started = if plan.flag("skip_prk_steps", false)? {
        run.heun(&timesteps)?;
        1
    } else if plan.steps < 4 {
        return Err(plan.refuse_steps("at least 4, for PNDM's Runge-Kutta steps"));
    } else {
        run.runge_kutta(&timesteps)?;
        3
    };
    for &timestep in &timesteps[started..] {
        run.multistep(timestep);
    }
    Ok(run.steps)
}

impl Pndm<'_> {
    /// The first step, which is corrected with the slope at its end.
    fn heun(&mut self, timesteps: &[usize]) -> Result<(), FileError> {
        self.multistep(timesteps[0]);
        if let Some(&second) = timesteps.get(1) {
            self.plan.checked(vec![(second + self.stride) as f64])?;
            let next = self.transfer(0, (output(0) + output(1)) * 0.5, second + self.stride, Some(second));
            self.steps.push(Step::new(second as f64, next));
        }
        Ok(())
    }

    /// The first three steps, each of four calls of the model.
    fn runge_kutta(&mut self, timesteps: &[usize]) -> Result<(), FileError> {
        let half = self.stride / 2;
        for pair in timesteps[..4].windows(2) {
            let (from, middle, to, first) = (pair[0], pair[1] + half, pair[1], self.steps.len());
            self.plan.checked(vec![middle as f64])?;
            let all = (output(first) + output(first + 3)) * (1.0 / 6.0)
                + (output(first + 1) + output(first + 2)) * (1.0 / 3.0);
            for (timestep, slope, target) in [
                (from, output(first), from.checked_sub(half)),
                (middle, output(first + 1), Some(middle)),
                (middle, output(first + 2), Some(to)),
                (to, all, Some(to)),
            ] {
                self.steps.push(Step::new(timestep as f64, self.transfer(first, slope, from, target)));
            }
            self.kept.push(first);
        }
        Ok(())
    }

    fn multistep(&mut self, timestep: usize) {
        let step = self.steps.len();
        self.kept.push(step);
        let mut slope = Mix(Vec::new());
        for (&earlier, &weight) in self.kept.iter().rev().zip(ADAMS[self.kept.len().min(4) - 1]) {
            slope = slope + output(earlier) * weight;
        }
        let next = self.transfer(step, slope, timestep, timestep.checked_sub(self.stride));
        self.steps.push(Step::new(timestep as f64, next));
    }

    /// Takes the latent of this `step` from one timestep to another, as DDIM would if the model returned `slope`.
    fn transfer(&self, step: usize, slope: Mix, from: usize, to: Option<usize>) -> Mix {
        let (from, to) = (self.plan.level(from), to.map_or(self.end, |to| self.plan.level(to)));
        let growth = to.signal / from.signal;
        state(step) * growth + self.plan.noise_in(state(step), slope, from) * (to.noise - growth * from.noise)
    }
}
