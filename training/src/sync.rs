//! What the ranks agree on, in terms of the three collective calls.

use std::collections::BTreeMap;

use burn::module::Module;
use gradzoo_ops::{AnyTensor, Precision, params};

use crate::{Collective, CollectiveError, Gradients, TrainError};

/// Stops, naming the first difference, unless all ranks have the same tensors and train the same ones.
pub(crate) fn compare_models<M: Module>(
    ranks: &mut dyn Collective,
    model: &M,
    precision: Precision,
) -> Result<(), TrainError> {
    let describe = |(name, value): (String, AnyTensor)| {
        let role = if value.is_trainable() { "trainable" } else { "frozen" };
        format!("`{name}` ({role}, {:?}, {:?})\n", value.dtype(), value.shape())
    };
    let mut own = format!("the precision {precision}\n");
    own.extend(params::values(model).into_iter().map(describe));
    let lists = ranks.gather(own.into_bytes())?;
    let lists: Vec<_> = lists.iter().map(|list| String::from_utf8_lossy(list)).collect();
    let lines = |rank: usize| lists[rank].lines().chain(["no more parameters"]);
    for rank in 1..lists.len() {
        if let Some((expected, found)) = lines(0).zip(lines(rank)).find(|(expected, found)| expected != found)
        {
            return Err(TrainError::DifferentModels {
                rank,
                expected: expected.to_owned(),
                found: found.to_owned(),
            });
        }
    }
    Ok(())
}

/// Gives the tensors that `selected` accepts the values that they have on rank 0.
pub(crate) fn broadcast<M: Module>(
    ranks: &mut dyn Collective,
    model: M,
    selected: impl Fn(&str) -> bool,
) -> Result<M, CollectiveError> {
    let own = params::values(&model).into_iter().filter(|(name, _)| selected(name));
    let mut first = ranks.broadcast(own.map(|(_, value)| value.without_autodiff()).collect())?.into_iter();
    Ok(params::map(model, |name, own| {
        selected(name).then(|| first.next()).flatten().map(|value| value.in_place_of(own))
    }))
}

/// Adds one number up over the ranks, in their order.
pub(crate) fn total(ranks: &mut dyn Collective, own: f64) -> Result<f64, CollectiveError> {
    Ok(numbers(ranks, own)?.into_iter().sum())
}

/// The norm of the summed `gradients` as rank 0 finds it, or an error on all ranks.
///
/// A GPU adds in no fixed order. Ranks that clipped by a norm of their own would drift apart.
pub(crate) fn norm(
    ranks: &mut dyn Collective,
    gradients: &Gradients,
) -> Result<Result<f64, TrainError>, CollectiveError> {
    let own = gradients.global_norm();
    let norms = numbers(ranks, *own.as_ref().unwrap_or(&f64::NAN))?;
    Ok(own.and_then(|own| {
        if norms.iter().all(|norm| norm.is_finite()) {
            Ok(norms.first().copied().unwrap_or(own))
        } else {
            Err(TrainError::NonFinite(gradients.0.keys().cloned().collect()))
        }
    }))
}

fn numbers(ranks: &mut dyn Collective, own: f64) -> Result<Vec<f64>, CollectiveError> {
    let number = |bytes: Vec<u8>| match bytes.try_into() {
        Ok(bytes) => Ok(f64::from_le_bytes(bytes)),
        Err(_) => Err(CollectiveError::OutOfStep("expected one number from every rank".to_owned())),
    };
    ranks.gather(own.to_le_bytes().to_vec())?.into_iter().map(number).collect()
}

/// Adds the ranks' gradients up, in the order of the names.
///
/// Ranks may take different branches. So they first exchange a mask of what has a gradient: a rank without one
/// adds zeros, and a parameter that no rank reached stays without, which keeps weight decay off it.
pub(crate) fn sum_gradients(
    ranks: &mut dyn Collective,
    mut own: Gradients,
    leaves: &BTreeMap<String, AnyTensor>,
) -> Result<Gradients, CollectiveError> {
    let masks = ranks.gather(leaves.keys().map(|name| u8::from(own.get(name).is_some())).collect())?;
    let is_reached = |index: usize| masks.iter().any(|mask| mask.get(index) == Some(&1));
    let reached = leaves.iter().enumerate().filter(|(index, _)| is_reached(*index));
    let (names, gradients): (Vec<_>, Vec<_>) = reached
        .map(|(_, (name, leaf))| (name.clone(), own.0.remove(name).unwrap_or_else(|| leaf.zeros_like())))
        .unzip();
    Ok(Gradients(names.into_iter().zip(ranks.sum(gradients)?).collect()))
}
