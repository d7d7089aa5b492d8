//! Each tensor's gradient against the slope of the loss, along one direction.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::tensor::DType;
use gradzoo_ops::{AnyTensor, devices, params, stats};
use gradzoo_training::TrainError;

use crate::check::cast;
use crate::check::context::{Context, Plan};
use crate::check::ledger::Ledger;
use crate::check::reference::{Inert, Reference};
use crate::report::Cause;
use crate::{Subject, Verdict};

/// As a share of the gradient's norm, beside what the measurement itself may be off by.
const TOLERANCE: f64 = 1e-4;
/// A measurement that may be off by more than this share of the gradient's norm proves nothing.
const RESOLUTION: f64 = 0.1;

/// What was measured along a direction of length 1.
struct Slope {
    name: String,
    by_gradient: f64,
    by_differences: f64,
    uncertainty: f64,
    gradient_norm: f64,
}

pub(super) fn check<S: Subject>(
    context: &Context<'_, S>,
    primed: &S::Model,
    ledger: &mut Ledger,
) -> Result<(), TrainError> {
    let has_trained = |name: &str| ledger.verdict(name).is_some_and(Verdict::has_trained);
    let measure = |dtype| slopes(&context.in_dtype(dtype), &cast(primed, dtype), &has_trained);
    // Burn panics where the model mixes an f32 tensor of its own with the f64 ones.
    let wide = context.checker.device().supports_dtype(DType::F64);
    let (slopes, is_wide) = match wide.then(|| catch_unwind(AssertUnwindSafe(|| measure(DType::F64)))) {
        Some(Ok(slopes)) => (slopes?, true),
        _ => (measure(DType::F32)?, false),
    };
    if !is_wide {
        ledger.leave_unchecked(
            "finite differences in f64, which the model cannot run in; f32 finds only large errors",
        );
    }
    let (mut wrong, mut is_unresolved) = (Vec::new(), false);
    for Slope { name, by_gradient, by_differences, uncertainty, gradient_norm } in &slopes {
        if (by_gradient - by_differences).abs() > TOLERANCE * gradient_norm + uncertainty {
            let detail =
                format!("it gives a slope of {by_gradient:.3e}, and finite differences {by_differences:.3e}");
            ledger.fail(name, Verdict::WrongGradient, detail);
            wrong.push(name.as_str());
        } else {
            is_unresolved |= !uncertainty.is_finite() || *uncertainty > RESOLUTION * gradient_norm;
        }
    }
    if is_unresolved {
        ledger.leave_unchecked(
            "finite differences of some tensors, whose slopes are lost in the loss's rounding or kinks",
        );
    }
    let cause =
        "an operation between them and the loss has a backward pass that does not match its forward pass";
    let fix = "check the hand-written gradients, and any `detach`, that follow the last of these layers";
    ledger.explain(Verdict::WrongGradient, Cause::new(cause, fix, &wrong));
    Ok(())
}

fn slopes<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    selected: &dyn Fn(&str) -> bool,
) -> Result<Vec<Slope>, TrainError> {
    let device = context.plain_device();
    let draws = context.draws(0, 0, &Plan::PATIENT, &device);
    let reference = Reference::compute(context, model, &draws, Inert::AtLeast(&|_| true), None)?;
    // The loss's relative rounding error, and the step as a share of the tensor's norm.
    let (rounding, share) = match context.dtype {
        DType::F64 => (f64::EPSILON, 1e-6),
        _ if devices::uses_tf32(&device) => (context.tolerances().forward / 16.0, 1e-1),
        _ => (f64::from(f32::EPSILON), 1e-2),
    };

    let mut slopes = Vec::new();
    for (name, value) in params::values(model).into_iter().filter(|(name, _)| selected(name)) {
        let Some(gradient) = reference.gradient(&name).filter(|_| !reference.is_zero(&name)) else {
            continue;
        };
        // The gradient's own direction shows a wrong factor best, and a random one what is missing from it.
        let random =
            context.checker.rng(&name).normal(&value.shape(), 1.0, &gradient.device()).cast(context.dtype);
        let direction = unit(unit(gradient.clone()) + unit(random) * 0.5);
        let by_gradient: f64 = (gradient.clone().flatten() * direction.clone().flatten()).sum().into_scalar();

        let loss_at = |distance: f64| {
            let moved = (value.without_autodiff() + direction.clone() * distance).constant_on(&device);
            context.loss_with(model, &draws[0], |other, _| (other == name).then(|| moved.clone()))
        };
        let central = |step: f64| Ok::<_, TrainError>((loss_at(step)? - loss_at(-step)?) / (2.0 * step));
        let step = share * stats::norm(&value).clamp(0.1, 1.0);
        let (coarse, fine) = (central(step)?, central(step / 2.0)?);
        // The two differ by the curvature, and by any kink such as ReLU's that lies within a step.
        let uncertainty = 4.0 * (coarse - fine).abs() + 16.0 * rounding * reference.loss_size / step;
        slopes.push(Slope {
            gradient_norm: stats::norm(gradient),
            name,
            by_gradient,
            by_differences: fine,
            uncertainty,
        });
    }
    Ok(slopes)
}

fn unit(tensor: AnyTensor) -> AnyTensor {
    let norm = stats::norm(&tensor);
    tensor * norm.recip()
}
