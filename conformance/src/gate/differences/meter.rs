//! Measures the slope of the loss along a direction through some tensors, and how far that can be trusted.

use std::collections::HashMap;

use burn::tensor::DType;
use gradzoo_ops::{AnyTensor, params, stats};
use gradzoo_training::TrainError;
use gradzoo_verdicts::facts::{Fit, Slope};

use super::targets::Target;
use crate::Subject;
use crate::gate::context::{Context, Draw, noise_like};
use crate::gate::reference::look;

pub(super) const UNKNOWN: Slope = Slope { by_gradient: 1.0, by_differences: 0.0, uncertainty: f64::MAX };

pub(super) struct Meter<'a, S: Subject> {
    context: Context<'a, S>,
    model: &'a S::Model,
    condition: Option<&'a str>,
    draw: Draw<S::Batch>,
    loss: f64,
}

/// A direction through a group, along which each tensor's gradient gives about one or two `unit`s.
struct Direction {
    moves: HashMap<String, AnyTensor>,
    unit: f64,
    by_gradient: f64,
}

impl<'a, S: Subject> Meter<'a, S> {
    pub(super) fn new(
        context: Context<'a, S>,
        model: &'a S::Model,
        condition: Option<&'a str>,
    ) -> Result<Self, TrainError> {
        let draw = context.first_draw(condition);
        let loss = context.loss_with(model, &draw, |_, _| None)?;
        Ok(Self { context, model, condition, draw, loss })
    }

    /// Notes it if another thread's draws have changed the loss, since the measurements then mean nothing.
    pub(super) fn check_that_it_repeats(&self) -> Result<(), TrainError> {
        if !self.context.subject.draws_from_burn() {
            return Ok(());
        }
        let again = self.context.loss_with(self.model, &self.draw, |_, _| None)?;
        if !self.context.is_same_loss(again, self.loss) {
            self.context.trace.with(|traces| traces.has_varied = true);
        }
        Ok(())
    }

    /// The best measurement along the direction with this `number`.
    ///
    /// The first step is long enough to move a part of the loss that is computed in f32, such as a term that was read
    /// out as a plain number. A shorter one crosses fewer kinks but would miss that part, so it can only acquit. A
    /// longer one must bear out a wrong slope, which may be no more than such a part's rounding.
    pub(super) fn slope(&self, group: &[&Target], number: usize) -> Result<Slope, TrainError> {
        let direction = self.direction(group, number);
        let narrow = if self.context.checker.meets_tf32() {
            self.context.tolerances().forward / 16.0
        } else {
            f64::from(f32::EPSILON)
        };
        let is_wide = self.context.dtype == DType::F64;
        let (step, shorter, longer, rounding): (_, &[f64], _, _) =
            if is_wide { (1e-4, &[1e-6, 1e-8], 1e-2, f64::EPSILON) } else { (3e-3, &[3e-4], 3e-2, narrow) };

        let mut best = self.measure(&direction, step, rounding)?;
        if best.fit() == Fit::Exact || (best.fit() == Fit::Rough && !is_wide) {
            return Ok(best);
        }
        if best.fit() == Fit::Wrong {
            // A group is only halved for it.
            if group.len() > 1 {
                return Ok(best);
            }
            let long = self.measure(&direction, longer, narrow)?;
            let is_borne_out =
                (best.by_differences - long.by_differences).abs() <= best.uncertainty + long.uncertainty;
            // If the loss follows the short step at all, a large constant in it is not in f32.
            let part = if is_wide && best.by_differences != 0.0 {
                self.loss.abs().min(64.0)
            } else {
                self.loss.abs()
            };
            let floor = 4.0 * narrow * part / (longer * direction.unit);
            let is_above_rounding = (best.by_gradient - best.by_differences).abs() > floor;
            let (slope, step) = if is_borne_out && is_above_rounding { (best, step) } else { (long, longer) };
            return if is_wide { Ok(slope) } else { self.doubted(slope, &direction, step) };
        }
        for &step in shorter {
            let short = self.measure(&direction, step, rounding)?;
            match short.fit() {
                Fit::Exact => return Ok(short),
                Fit::Rough if short.uncertainty < best.uncertainty => best = short,
                _ => {}
            }
        }
        if best.fit() == Fit::Unknown {
            best = self.doubted(self.measure(&direction, longer, narrow)?, &direction, longer)?;
        }
        Ok(best)
    }

    fn direction(&self, group: &[&Target], number: usize) -> Direction {
        let unit = group.iter().map(|target| target.strength).fold(f64::INFINITY, f64::min);
        let mut direction = Direction { moves: HashMap::new(), unit, by_gradient: 0.0 };
        for target in group {
            let mut rng = self.context.checker.rng(&format!("direction {number} of {}", target.name));
            let mut random = noise_like(&target.gradient, 1.0, rng.fork("random"));
            if dot(&random, &target.gradient) < 0.0 {
                random = random * -1.0;
            }
            let mut own = random;
            if target.lean > 0.0 {
                own = own + target.gradient.clone() * (target.lean / stats::norm(&target.gradient));
            }
            if let Some(mask) = &target.mask {
                own = AnyTensor::from(own.flatten() * mask.clone().flatten()).reshape(&mask.shape());
            }
            // Unequal shares, so that the errors of two tensors cannot cancel.
            let share = 1.0 + rng.below(1000) as f64 / 1000.0;
            let own = own * (share * target.size * unit / target.strength);
            direction.by_gradient += dot(&own, &target.gradient) / unit;
            direction.moves.insert(target.name.clone(), own);
        }
        direction
    }

    /// Central differences over `step`, and if they do not settle it, over half of it too.
    fn measure(&self, direction: &Direction, step: f64, rounding: f64) -> Result<Slope, TrainError> {
        // The central slope, and half of what the two one-sided ones differ by.
        let sides = |step: f64| {
            let (above, below) = (self.loss_at(direction, step)?, self.loss_at(direction, -step)?);
            let scale = 2.0 * step * direction.unit;
            Ok::<_, TrainError>(((above - below) / scale, (above + below - 2.0 * self.loss) / scale))
        };
        let by_gradient = direction.by_gradient;
        let floor = 16.0 * rounding * self.loss.abs() / (step * direction.unit);
        let (whole, whole_bend) = sides(step)?;
        let first = Slope { by_gradient, by_differences: whole, uncertainty: floor };
        if first.fit() == Fit::Exact {
            return Ok(first);
        }
        let (half, half_bend) = sides(step / 2.0)?;
        // Curvature bends in proportion to the step. What is left is a kink, such as ReLU's.
        let kink = (2.0 * half_bend - whole_bend).abs();
        let by_differences = (4.0 * half - whole) / 3.0;
        let uncertainty = 4.0 * ((whole - half).abs() + kink) + floor;
        Ok(if uncertainty.is_finite() { Slope { by_gradient, by_differences, uncertainty } } else { UNKNOWN })
    }

    /// Adds to the uncertainty of a wrong `slope` how far the gradient's is from the mean of those a `step` to either side.
    ///
    /// Differences measure the mean slope over their step. A saturated softmax has a gradient that holds for a much
    /// shorter way, or is only rounding. One that lacks a path is as steady as a sound one.
    fn doubted(&self, slope: Slope, direction: &Direction, step: f64) -> Result<Slope, TrainError> {
        if slope.fit() != Fit::Wrong {
            return Ok(slope);
        }
        let mut mean = 0.0;
        for distance in [step, -step] {
            let moved = params::map(self.model.clone(), |name, value| {
                let own = direction.moves.get(name)?;
                Some((value.without_autodiff() + own.clone() * distance).in_place_of(value))
            });
            let gradients = look(&self.context, &moved, self.context.first_draw(self.condition))?;
            for (name, own) in &direction.moves {
                if let Some(gradient) = gradients.get(name) {
                    mean += dot(own, &gradient.value) / direction.unit / 2.0;
                }
            }
        }
        Ok(Slope { uncertainty: slope.uncertainty + 2.0 * (mean - slope.by_gradient).abs(), ..slope })
    }

    fn loss_at(&self, direction: &Direction, distance: f64) -> Result<f64, TrainError> {
        self.context.loss_with(self.model, &self.draw, |name, value| {
            direction.moves.get(name).map(|own| value.clone() + own.clone() * distance)
        })
    }
}

fn dot(a: &AnyTensor, b: &AnyTensor) -> f64 {
    (a.clone().flatten() * b.clone().flatten()).sum().into_scalar()
}
