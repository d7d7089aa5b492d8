//! The comparisons and their tolerances. Every tensor of an expectation file ends up in one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use burn::tensor::Device;
use gradzoo_ops::files::{FileError, TensorFile};
use gradzoo_ops::{AnyTensor, stats};
use gradzoo_training::Gradients;

// All tolerances are relative L2, and hold on every device. Torch's own f32 is off its f64 by 2e-6 in outputs, 2.3e-5 in
// gradients and 5.5e-5 in displacements. The smallest known mistake changes a gradient by 2.4e-4.
const VALUE: f64 = 1e-5;
pub(super) const GRADIENT: f64 = 1e-4;
/// For a gradient that is zero by algebra, as a share of the global norm.
const NOISE: f64 = 1e-6;
/// For how far AdamW has moved a tensor in several steps, with each element weighed by its conditioning.
pub(super) const DISPLACEMENT: f64 = 5e-4;

pub(super) type Named = (String, AnyTensor);

/// A model after a step of AdamW.
pub(super) struct Stepped {
    pub(super) weights: Vec<Named>,
    /// How much each element counts, from 0 to 1. A tensor that is not here counts in full.
    pub(super) shares: BTreeMap<String, AnyTensor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Group {
    Traces,
    Outputs,
    Gradients,
    ZeroGradients,
    AbsentGradients,
    Steps,
    /// What the model does not compute, by design. The reason follows the name.
    LeftOut,
}

#[derive(Clone, Debug)]
pub(super) struct Comparison {
    pub(super) group: Group,
    pub(super) name: String,
    /// The error and its tolerance, or why there is nothing to measure.
    pub(super) result: Result<(f64, f64), String>,
}

impl Comparison {
    pub(super) fn passed(&self) -> bool {
        matches!(self.result, Ok((error, tolerance)) if error <= tolerance)
    }

    /// Says which part of the case it is from.
    pub(super) fn within(self, part: &str) -> Self {
        Self { name: format!("{part}/{}", self.name), ..self }
    }

    fn of(group: Group, name: &str, found: &AnyTensor, expected: &AnyTensor, tolerance: f64) -> Self {
        if found.shape() == expected.shape() {
            Self {
                group,
                name: name.to_owned(),
                result: Ok((stats::relative_error(found, expected), tolerance)),
            }
        } else {
            Self::failed(
                group,
                name,
                &format!("expected the shape {:?}, found {:?}", expected.shape(), found.shape()),
            )
        }
    }

    fn failed(group: Group, name: &str, why: &str) -> Self {
        Self { group, name: name.to_owned(), result: Err(why.to_owned()) }
    }
}

/// The video models run on folded clips `[B * F, C, H, W]`, where the originals have `[B, C, F, H, W]`.
fn laid_out_as(found: &AnyTensor, expected: &AnyTensor) -> AnyTensor {
    match (&found.shape()[..], &expected.shape()[..]) {
        (&[rows, channels, height, width], &[clips, _, frames, _, _]) if rows == clips * frames => found
            .clone()
            .reshape(&[clips, frames, channels, height, width])
            .into_ranked::<5>()
            .swap_dims(1, 2)
            .into(),
        _ => found.clone(),
    }
}

/// `weight` on the CPU, with the `expected` value wherever the two differ by no more than f32's last bit for each step.
///
/// A step of weight decay alone may be only a few such bits long, so this rounding would be a large part of it.
fn without_rounding(weight: &AnyTensor, expected: &AnyTensor, steps: usize) -> AnyTensor {
    let (weight, shape) = (weight.constant_on(&Device::flex()), expected.shape());
    if weight.shape() != shape {
        return weight;
    }
    let (weight, expected) = (weight.flatten(), expected.clone().flatten());
    let rounding = expected.clone().abs() * (steps as f32 * f32::EPSILON);
    let is_rounding = (weight.clone() - expected.clone()).abs().lower_equal(rounding);
    AnyTensor::from(weight.mask_where(is_rounding, expected)).reshape(&shape)
}

/// How far each element of `weight` is from `start`, times its share. A weight of another shape stays as it is.
fn displacement(weight: AnyTensor, start: &AnyTensor, shares: Option<&AnyTensor>) -> AnyTensor {
    let shape = start.shape();
    if weight.shape() != shape {
        return weight;
    }
    let mut moved = weight.flatten() - start.clone().flatten();
    if let Some(shares) = shares {
        moved = moved * shares.clone().flatten();
    }
    AnyTensor::from(moved).reshape(&shape)
}

/// A file of expectations.
pub(super) struct Expected(TensorFile);

impl Expected {
    pub(super) fn open(path: &Path) -> Result<Self, FileError> {
        Ok(Self(TensorFile::open(path)?))
    }

    pub(super) fn get(&self, name: &str) -> Result<Option<AnyTensor>, FileError> {
        self.0.shape(name).map(|_| self.0.floats(name, &Device::flex())).transpose()
    }

    /// Compares all that is not a gradient, in the order of `found`, which is that of the forward pass.
    ///
    /// The file must have the `required` names.
    pub(super) fn values(&self, found: &[Named], required: &[&str]) -> Result<Vec<Comparison>, FileError> {
        let group = |name: &str| if name.starts_with("trace.") { Group::Traces } else { Group::Outputs };
        let mut open: BTreeSet<_> = self.0.names().filter(|name| !name.starts_with("grad.")).collect();
        open.extend(required);
        let mut comparisons = Vec::new();
        for (name, value) in found.iter().filter(|(name, _)| open.remove(name.as_str())) {
            let expected = self.0.floats(name, &Device::flex())?;
            comparisons.push(Comparison::of(
                group(name),
                name,
                &laid_out_as(value, &expected),
                &expected,
                VALUE,
            ));
        }
        comparisons.extend(
            open.into_iter().map(|name| Comparison::failed(group(name), name, "the model has no such value")),
        );
        Ok(comparisons)
    }

    /// Compares a file that has all of `found`, and perhaps one more output that is left out for a reason.
    pub(super) fn outputs(
        &self,
        found: &[Named],
        (left_out, reason): (&str, &str),
    ) -> Result<Vec<Comparison>, FileError> {
        let mut comparisons =
            self.values(found, &Vec::from_iter(found.iter().map(|(name, _)| name.as_str())))?;
        if let Some(comparison) = comparisons.iter_mut().find(|comparison| comparison.name == left_out) {
            *comparison = Comparison {
                group: Group::LeftOut,
                name: format!("{left_out}, {reason}"),
                result: Ok((0.0, 0.0)),
            };
        }
        Ok(comparisons)
    }

    /// Compares the gradient, or its absence, of every tensor that either side knows.
    pub(super) fn gradients(
        &self,
        found: &Gradients,
        trainable: &BTreeSet<String>,
        no_grad: &BTreeSet<String>,
    ) -> Result<Vec<Comparison>, FileError> {
        let global_norm = found.iter().map(|(_, gradient)| stats::norm(gradient).powi(2)).sum::<f64>().sqrt();
        let stored = self.0.names().filter_map(|name| name.strip_prefix("grad."));
        let names: BTreeSet<_> = stored.chain(trainable.iter().chain(no_grad).map(String::as_str)).collect();
        let compare = |name: &str| {
            let key = format!("grad.{name}");
            let failed = |why| Comparison::failed(Group::Gradients, &key, why);
            let measured = |group, error, tolerance| Comparison {
                group,
                name: key.clone(),
                result: Ok((error, tolerance)),
            };
            Ok(match (found.get(name), self.get(&key)?, no_grad.contains(name)) {
                _ if !trainable.contains(name) => failed("the model has no such trainable tensor"),
                (_, Some(_), true) => failed("the case has this gradient and also lists it under `no_grad`"),
                (_, None, false) => failed("the case neither has this gradient nor lists it under `no_grad`"),
                (Some(_), None, true) => failed("expected no gradient, found one"),
                (None, Some(_), false) => failed("expected a gradient, found none"),
                (None, None, true) => measured(Group::AbsentGradients, 0.0, 0.0),
                (Some(found), Some(zeros), false)
                    if stats::norm(&zeros) == 0.0 && found.shape() == zeros.shape() =>
                {
                    measured(
                        Group::ZeroGradients,
                        stats::norm(found) / global_norm.max(f64::MIN_POSITIVE),
                        NOISE,
                    )
                }
                (Some(found), Some(expected), false) => {
                    Comparison::of(Group::Gradients, &key, found, &expected, GRADIENT)
                }
            })
        };
        names.into_iter().map(compare).collect()
    }

    /// Compares the `losses`, and how far the weights are from `start` after the steps that the file has.
    ///
    /// The file must have every trainable tensor after the last step.
    pub(super) fn steps(
        &self,
        start: &[Named],
        after: &[Stepped],
        losses: AnyTensor,
    ) -> Result<Vec<Comparison>, FileError> {
        let mut open: BTreeSet<_> = self.0.names().filter(|&name| name != "losses").collect();
        let expected_losses = self.0.floats("losses", &Device::flex())?;
        let mut comparisons = vec![Comparison::of(Group::Steps, "losses", &losses, &expected_losses, VALUE)];
        let start: BTreeMap<_, _> =
            start.iter().map(|(name, value)| (name, value.constant_on(&Device::flex()))).collect();
        for (step, Stepped { weights, shares }) in (1..).zip(after) {
            for (name, weight) in weights.iter().filter(|(_, weight)| weight.is_trainable()) {
                let key = format!("step{step}.{name}");
                open.remove(key.as_str());
                let moved = |weight: AnyTensor| displacement(weight, &start[name], shares.get(name));
                comparisons.push(match self.get(&key)? {
                    Some(expected) => Comparison::of(
                        Group::Steps,
                        &key,
                        &moved(without_rounding(weight, &expected, step)),
                        &moved(expected),
                        DISPLACEMENT,
                    ),
                    None if step == after.len() => {
                        Comparison::failed(Group::Steps, &key, "the case lacks this tensor")
                    }
                    None => continue,
                });
            }
        }
        comparisons.extend(
            open.into_iter()
                .map(|name| Comparison::failed(Group::Steps, name, "the model has no such value")),
        );
        Ok(comparisons)
    }
}
