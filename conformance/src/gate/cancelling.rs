//! Whether a vector whose gradient is exactly zero is added and taken off again, as a critic's last bias is in
//! `fake - real`.
//!
//! One that is multiplied by zero, or stuck behind a clamp, has the same gradient. Shifts tell them apart: the first
//! costs the loss no more than the digits that the shift takes, the second nothing, and the third changes it outright.

use std::collections::BTreeSet;

use burn::tensor::DType;
use gradzoo_ops::{AnyTensor, stats};
use gradzoo_training::TrainError;
use gradzoo_verdicts::names::layer_of;
use gradzoo_verdicts::{Judge, Need};

use super::context::{Context, noise_like};
use super::reference::look;
use crate::Subject;

const MOST_VECTORS: usize = 32;
/// How many roundings of a shifted value may add up in the loss.
const ROUNDINGS: f64 = 64.0;

pub(super) fn find<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    judge: &mut Judge,
) -> Result<(), TrainError> {
    let pending = judge.pending(Need::Gradient);
    let is_vector = |name: &str| context.scope.get(name).is_some_and(|param| param.is_vector());
    let dead_layers: BTreeSet<_> =
        pending.iter().filter(|name| !is_vector(name)).map(|name| layer_of(name)).collect();
    let alone = pending.iter().filter(|name| is_vector(name) && !dead_layers.contains(layer_of(name)));
    let alone: Vec<_> = alone.take(context.budget(MOST_VECTORS)).map(|&name| name.to_owned()).collect();
    if alone.is_empty() {
        return Ok(());
    }
    let (wide, model) = context.widened(primed);
    let draw = wide.first_draw(None);
    let plain = wide.loss_with(&model, &draw, |_, _| None)?;
    let epsilon = if wide.dtype == DType::F64 { f64::EPSILON } else { f64::from(f32::EPSILON) };
    // How strongly the loss follows a value, as far as the other gradients tell.
    let gradients = look(&wide, &model, wide.first_draw(None))?;
    let scale = gradients.values().map(|gradient| stats::norm(&gradient.value)).fold(0.0, f64::hypot);

    for name in alone {
        let (mut is_rounding, mut has_changed) = (true, false);
        for shift in [16.0, -16.0, 1e3, -1e3, 1e5, 1.0 / epsilon] {
            let shifted = |other: &str, value: &AnyTensor| {
                (other == name)
                    .then(|| value.clone() + noise_like(value, shift, context.checker.rng("shift")))
            };
            let change = (wide.loss_with(&model, &draw, shifted)? - plain).abs();
            is_rounding &= change <= epsilon * (ROUNDINGS * shift.abs() * scale + 4.0 * plain.abs());
            has_changed |= change > 0.0;
        }
        judge.learn(&name, |facts| facts.cancels = Some(is_rounding && has_changed));
    }
    Ok(())
}
