//! The tensors whose gradients are to be checked, and the kinds of direction through them.

use std::collections::{HashMap, HashSet};

use gradzoo_ops::{AnyTensor, params, stats};
use gradzoo_training::TrainError;
use gradzoo_verdicts::Declared;

use crate::gate::context::Context;
use crate::gate::reference::look;
use crate::{Subject, tensors};

/// What a direction is made of.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aim {
    /// The gradient's own direction, which rises furthest above the rounding, and a random one.
    Leaning,
    /// Only a random one. It shows a missing path that is at right angles to the gradient.
    Random,
    /// Only the elements whose gradient is exactly zero, along which the loss must not change at all.
    Dead,
}

/// One tensor that a batch reaches.
#[derive(Clone)]
pub(super) struct Target {
    pub(super) name: String,
    /// About how much the loss changes along one of its directions.
    pub(super) strength: f64,
    pub(super) gradient: AnyTensor,
    /// The size of a typical element, and so of a direction's.
    pub(super) size: f64,
    /// How much of the gradient a direction has in it. An inert tensor's have none.
    pub(super) lean: f64,
    /// Zero in the elements that a direction leaves alone.
    pub(super) mask: Option<AnyTensor>,
}

/// Those of the tensors `names` that the context's first batch reaches, for leaning directions.
pub(super) fn find<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    condition: Option<&str>,
    names: &[&str],
    inert: &HashSet<&str>,
) -> Result<Vec<Target>, TrainError> {
    let mut gradients = look(context, model, context.first_draw(condition))?;
    let values: HashMap<_, _> = params::values(model).into_iter().collect();
    let mut targets = Vec::new();
    for param in names.iter().filter_map(|name| context.scope.get(name)) {
        let Some(gradient) = gradients.remove(&param.name).map(|gradient| gradient.value) else {
            continue;
        };
        let (norm, is_inert) = (stats::norm(&gradient), inert.contains(param.name.as_str()));
        if !norm.is_finite() || (norm == 0.0 && !is_inert) {
            continue;
        }
        let root = (param.shape.iter().product::<usize>() as f64).sqrt();
        let size = (stats::norm(&values[&param.name]) / root).clamp(0.05, 1.0);
        let lean = if is_inert { 0.0 } else { root.min(30.0) };
        let mask = mask_of_rows(param, &gradient);
        targets.push(Target {
            name: param.name.clone(),
            strength: size * norm * lean,
            gradient,
            size,
            lean,
            mask,
        });
    }
    // An inert tensor has no slope to go by. One that should have had one would be like the others.
    let mut strengths: Vec<_> =
        targets.iter().map(|target| target.strength).filter(|&own| own > 0.0).collect();
    strengths.sort_by(f64::total_cmp);
    let typical = strengths.get(strengths.len() / 2).copied().unwrap_or(1.0);
    for target in targets.iter_mut().filter(|target| target.lean == 0.0) {
        target.strength = typical;
    }
    Ok(targets)
}

fn mask_of_rows(param: &Declared, gradient: &AnyTensor) -> Option<AnyTensor> {
    let (rows, elements) = (param.rows.as_ref()?, param.shape.iter().product::<usize>());
    let may_move = |at: usize| rows.contains(&(at / (elements / param.shape[0])));
    Some(tensors::like(gradient, (0..elements).map(|at| f64::from(u8::from(may_move(at)))).collect()))
}

impl Target {
    /// The same for directions with this `aim`, if it has any.
    pub(super) fn aimed(&self, aim: Aim) -> Option<Self> {
        if aim == Aim::Leaning {
            return Some(self.clone());
        }
        if self.lean == 0.0 {
            return None;
        }
        let mut target = Self { strength: self.strength / self.lean, lean: 0.0, ..self.clone() };
        if aim == Aim::Dead {
            let gradient = self.gradient.clone().flatten();
            let mut dead = gradient.clone().zeros_like().mask_fill(gradient.equal_elem(0.0), 1.0);
            if let Some(rows) = &self.mask {
                dead = dead * rows.clone().flatten();
            }
            let dead = AnyTensor::from(dead).reshape(&self.gradient.shape());
            if stats::norm(&dead) == 0.0 {
                return None;
            }
            target.mask = Some(dead);
        }
        Some(target)
    }
}
