//! What the gate and the monitor both measure on a model's tensors.

use std::collections::{BTreeSet, HashMap};

use burn::module::Module;
use burn::tensor::{Int, Tensor, TensorData};
use gradzoo_ops::params::{self, ParamInfo};
use gradzoo_ops::{AnyTensor, stats};
use gradzoo_verdicts::facts::{LowBias, Reach};
use gradzoo_verdicts::{Declared, Judge, Scope};

/// A tensor with more elements than this is reduced on its device, and not copied to the host.
pub(crate) const FEW: usize = 1 << 14;

/// Hashes, by name.
pub(crate) type Fingerprints = std::collections::BTreeMap<String, u128>;

/// The parameters that are trainable leaves, and those of them that have an id in common.
pub(crate) struct Leaves {
    trainable: BTreeSet<String>,
    sharing: BTreeSet<String>,
}

impl Leaves {
    pub(crate) fn of<M: Module>(model: &M) -> Self {
        let trainable = params::values(model).into_iter().filter(|(_, value)| value.is_trainable());
        let trainable: BTreeSet<_> = trainable.map(|(name, _)| name).collect();
        let mut owners: HashMap<_, Vec<_>> = HashMap::new();
        for param in params::layout(model).into_iter().filter(|param| trainable.contains(&param.name)) {
            owners.entry(param.id).or_default().push(param.name);
        }
        let sharing = owners.into_values().filter(|names| names.len() > 1).flatten().collect();
        Self { trainable, sharing }
    }

    /// Whether a trainer can take this parameter as trainable.
    pub(crate) fn can_train(&self, name: &str) -> bool {
        self.trainable.contains(name) && !self.sharing.contains(name)
    }

    /// Tells `judge` what shows in `model` before any step.
    pub(crate) fn show<M: Module>(&self, model: &M, judge: &mut Judge) {
        for (ParamInfo { name, shape, owner, .. }, (_, value)) in
            params::layout(model).into_iter().zip(params::values(model))
        {
            if shape.len() == 1 {
                judge.run_facts().low_biases.extend(low_bias(&name, &owner, &value));
            }
            judge.learn(&name, |facts| {
                facts.is_tracked = Some(self.trainable.contains(&name));
                facts.shares_id = self.sharing.contains(&name);
                facts.first_norm = Some(stats::norm(&value));
            });
        }
    }
}

/// Activations are of about unit size, so hardly any gets past such a bias, or wins a softmax against it.
fn low_bias(name: &str, owner: &str, vector: &AnyTensor) -> Option<LowBias> {
    let values = values(vector);
    let highest = values.iter().copied().fold(f64::MIN, f64::max);
    let is_low: Vec<_> = values.iter().map(|&value| value <= -3.0 || value <= highest - 6.0).collect();
    let is_of_channels = owner.contains("Conv") || owner.contains("Norm");
    let is_of_a_router = ["rout", "gate", "gating"].iter().any(|word| name.contains(word));
    is_low.contains(&true).then_some(LowBias { is_low, is_of_channels, is_of_a_router })
}

/// The hash of each tensor that is not expected to train, and of the rows that are not in those that are.
pub(crate) fn resting<M: Module>(model: &M, scope: &Scope) -> Fingerprints {
    let hash = |(name, value): (String, AnyTensor)| {
        let param = scope.get(&name)?;
        let hash = if param.is_expected { frozen_rows(param, &value)? } else { stats::fingerprint(&value) };
        Some((name, hash))
    };
    params::values(model).into_iter().filter_map(hash).collect()
}

fn frozen_rows(param: &Declared, value: &AnyTensor) -> Option<u128> {
    let (moving, shape) = (param.rows.as_ref()?, &param.shape);
    let rows: Vec<_> = (0..shape[0]).filter(|row| !moving.contains(row)).map(|row| row as i64).collect();
    let count = Some(rows.len()).filter(|&count| count > 0)?;
    let table = value.without_autodiff().reshape(&[shape[0], shape[1..].iter().product()]).into_ranked::<2>();
    let rows = Tensor::<1, Int>::from_data(TensorData::new(rows, [count]), &table.device());
    Some(stats::fingerprint(&table.select(0, rows).into()))
}

/// Tells `judge` which slices a gradient [reaches](reach), unless it knows already that all are reached.
pub(crate) fn show_reach(judge: &mut Judge, name: &str, gradient: &AnyTensor, noise_share: f64) {
    judge.learn(name, |facts| {
        if facts.reach != Some(Reach::Whole) {
            facts.add_reach(reach(gradient, noise_share));
        }
    });
}

/// The slices with an element above this share of the largest. In a vector any counts, since a part of a bias may cancel.
pub(crate) fn reach(gradient: &AnyTensor, noise_share: f64) -> Reach {
    let shape = gradient.shape();
    let is_vector = shape.iter().filter(|&&size| size > 1).count() < 2;
    if !is_vector && shape.iter().product::<usize>() > FEW {
        return reach_on_device(gradient, noise_share);
    }
    let values = values(gradient);
    let largest = values.iter().fold(0.0, |largest, value| value.abs().max(largest));
    let floor = if is_vector { 0.0 } else { noise_share * largest };
    let is_reached: Vec<bool> = values.iter().map(|value| value.abs() > floor).collect();
    if !is_reached.contains(&false) {
        return Reach::Whole;
    }
    let along = |axis: usize| {
        let mut indices = vec![false; shape[axis]];
        for (run, values) in is_reached.chunks(shape[axis + 1..].iter().product()).enumerate() {
            let index = &mut indices[run % shape[axis]];
            *index = *index || values.contains(&true);
        }
        indices
    };
    Reach::Part((0..shape.len()).map(along).collect())
}

/// Only the largest size of each slice leaves the device.
fn reach_on_device(gradient: &AnyTensor, noise_share: f64) -> Reach {
    let (shape, sizes) = (gradient.shape(), gradient.without_autodiff().flatten().abs());
    let along = |axis: usize| {
        let (before, after): (usize, usize) =
            (shape[..axis].iter().product(), shape[axis + 1..].iter().product());
        let largest =
            values(&sizes.clone().reshape([before, shape[axis], after]).max_dim(2).max_dim(0).into());
        let floor = noise_share * largest.iter().copied().fold(0.0, f64::max);
        largest.into_iter().map(|size| size > floor).collect()
    };
    Reach::Part((0..shape.len()).map(along).collect())
}

/// All values on the host, in row-major order.
pub(crate) fn values(tensor: &AnyTensor) -> Vec<f64> {
    stats::widen(&tensor.to_data())
}

/// Values from all over the tensor, on the host: enough for a statistic, and cheap to copy.
pub(crate) fn some_values(tensor: &AnyTensor) -> Vec<f64> {
    const COUNT: usize = 1024;
    let elements: usize = tensor.shape().iter().product();
    if elements <= 4 * COUNT {
        return values(tensor);
    }
    // One from each stretch, and not at one place in all, which would be the same few columns.
    let place = |stretch: usize| stretch * elements / COUNT + stretch * 7919 % (elements / COUNT);
    pick(tensor, &Vec::from_iter((0..COUNT).map(place)))
}

/// The values at these row-major places. Of a large tensor, only those leave its device.
pub(crate) fn pick(tensor: &AnyTensor, places: &[usize]) -> Vec<f64> {
    if tensor.shape().iter().product::<usize>() <= FEW {
        let all = values(tensor);
        return places.iter().map(|&at| all[at]).collect();
    }
    let flat = tensor.without_autodiff().flatten();
    let indices = TensorData::new(places.iter().map(|&at| at as i64).collect(), [places.len()]);
    let indices = Tensor::<1, Int>::from_data(indices, &flat.device());
    values(&flat.select(0, indices).into())
}

/// A constant of these `values` in the shape, float type and place of `other`, without autodiff.
pub(crate) fn like(other: &AnyTensor, values: Vec<f64>) -> AnyTensor {
    let data = TensorData::new(values, other.shape()).convert_dtype(other.dtype());
    AnyTensor::from_data_as_stored(data, &other.device().without_autodiff())
}
