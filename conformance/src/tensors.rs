//! What the gate and the monitor both measure on a model's tensors.

use std::collections::{BTreeSet, HashMap};

use burn::module::Module;
use burn::tensor::{Int, Tensor, TensorData};
use gradzoo_ops::{AnyTensor, params, stats};
use gradzoo_verdicts::facts::Reach;
use gradzoo_verdicts::{Declared, Judge, Scope};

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
        for (name, value) in params::values(model) {
            judge.learn(&name, |facts| {
                facts.is_tracked = Some(self.trainable.contains(&name));
                facts.shares_id = self.sharing.contains(&name);
                facts.first_norm = Some(stats::norm(&value));
            });
        }
    }
}

/// The hash of each tensor that is not expected to train, and of the rows that are not in those that are.
pub(crate) fn resting<M: Module>(model: &M, scope: &Scope) -> Fingerprints {
    resting_of(model, scope, |_| true)
}

/// The same for the `selected` tensors.
pub(crate) fn resting_of<M: Module>(
    model: &M,
    scope: &Scope,
    selected: fn(&Declared) -> bool,
) -> Fingerprints {
    let hash = |(name, value): (String, AnyTensor)| {
        let param = scope.get(&name).filter(|param| selected(param))?;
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

/// Tells `judge` which slices a gradient other than zero reaches, unless it knows already that all are reached.
pub(crate) fn show_reach(judge: &mut Judge, name: &str, gradient: &AnyTensor) {
    judge.learn(name, |facts| {
        if facts.reach != Some(Reach::Whole) {
            facts.add_reach(reach(gradient));
        }
    });
}

pub(crate) fn reach(gradient: &AnyTensor) -> Reach {
    let (shape, data) = (gradient.shape(), gradient.to_data());
    let is_reached: Vec<bool> = match data.as_slice::<f32>() {
        Ok(values) => values.iter().map(|&value| value != 0.0).collect(),
        Err(_) => data.iter::<f64>().map(|value| value != 0.0).collect(),
    };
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

/// All values on the host, in row-major order.
pub(crate) fn values(tensor: &AnyTensor) -> Vec<f64> {
    stats::widen(&tensor.to_data())
}

/// The first values on the host: enough for a statistic, and cheap to copy.
pub(crate) fn first_values(tensor: &AnyTensor) -> Vec<f64> {
    let flat = tensor.without_autodiff().flatten();
    let count = flat.dims()[0].min(1024);
    values(&flat.narrow(0, 0, count).into())
}

/// A constant of these `values` in the shape, float type and place of `other`, without autodiff.
pub(crate) fn like(other: &AnyTensor, values: Vec<f64>) -> AnyTensor {
    let data = TensorData::new(values, other.shape()).convert_dtype(other.dtype());
    AnyTensor::from_data_as_stored(data, &other.device().without_autodiff())
}
