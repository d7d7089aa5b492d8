//! A trainer's state in a file. `docs/techniques.md` gives the format.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use burn::module::Module;
use burn::optim::StateSource;
use burn::store::burn_pack::Scalar;
use burn::tensor::{DType, TensorData};
use gradzoo_ops::files::{FileError, TensorFile, TensorWriter};
use gradzoo_ops::{AnyTensor, params};

use crate::Trainer;
use crate::average::Average;
use crate::optimizer::{Rule, State};
use crate::prodigy::Estimate;
use crate::scaling::LossScale;

/// A file has the lowest version that can hold it. Version 2 has a loss scale. Version 3 may have one, and has an EMA,
/// Prodigy's estimate or moments in 8 bits.
const SCALE: &str = "loss_scale";
const ESTIMATE: &str = "prodigy";
const AVERAGE: &str = "average/";

/// What the steps of a [`Trainer`] change, as it was at one time.
pub struct Snapshot {
    values: HashMap<String, AnyTensor>,
    states: HashMap<String, State>,
    steps: u64,
    scale: Option<LossScale>,
    estimate: Estimate,
    average: Average,
}

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Snapshot").field("steps", &self.steps).finish_non_exhaustive()
    }
}

impl<M: Module> Trainer<M> {
    /// The state that [`save_state`](Self::save_state) writes, in memory. After the next step it is a whole copy.
    pub fn snapshot(&self) -> Snapshot {
        let values =
            self.changing().into_iter().map(|(name, value)| (name, value.without_autodiff())).collect();
        let (states, average) = (self.states.clone(), self.average.clone());
        Snapshot { values, states, average, steps: self.steps, scale: self.scale, estimate: self.estimate }
    }

    /// Goes back to a snapshot of this trainer. Every rank must.
    pub fn rewind(&mut self, mut snapshot: Snapshot) {
        self.model =
            params::map(self.model.clone(), |name, own| Some(snapshot.values.remove(name)?.in_place_of(own)));
        (self.states, self.steps, self.scale) = (snapshot.states, snapshot.steps, snapshot.scale);
        (self.estimate, self.average) = (snapshot.estimate, snapshot.average);
    }

    /// Saves what the steps have changed: the trainable weights, the running statistics, the optimizer's state, the EMA,
    /// the loss scale and the number of steps. All of it is kept by name. It is the same on every rank, so one is enough.
    pub fn save_state(&self, path: &Path) -> Result<(), FileError> {
        let mut numbers = vec![("version", vec![self.version()]), ("steps", vec![self.steps as i64])];
        numbers.extend(self.scale.map(|scale| (SCALE, scale.numbers().to_vec())));
        // The parts of one weight that are still to be written.
        let held = RefCell::new(HashMap::new());
        let (changing, mut writer) = (self.changing(), TensorWriter::default());
        for (name, values) in numbers {
            let shape = [values.len()];
            writer.add(name, DType::I64, &shape, move || TensorData::new(values, shape));
        }
        if self.config.optimizer.prodigy().is_some() {
            let Estimate { distance, progress, steps } = self.estimate;
            writer.add(ESTIMATE, DType::F64, &[3], move || {
                TensorData::from([distance, progress, steps as f64])
            });
        }
        for (name, average) in &self.average.0 {
            writer.add(&format!("{AVERAGE}{name}"), average.dtype(), &average.shape(), || average.to_data());
        }
        for (name, value) in &changing {
            writer.add(&format!("weight/{name}"), value.dtype(), &value.shape(), || value.to_data());
            let Some(state) = self.states.get(name) else { continue };
            for (part, data) in self.parts(name, state) {
                let (key, held, dtype, shape) = (part.clone(), &held, data.dtype(), data.shape().clone());
                // Tensors are copied again when their turn comes. All at once would double a full fine-tune's memory.
                let number = (!part.starts_with("tensor/")).then_some(data);
                writer.add(&part, dtype, shape.as_slice(), move || {
                    let mut held = held.borrow_mut();
                    number.or_else(|| held.remove(&key)).unwrap_or_else(|| {
                        *held = self.parts(name, state).into_iter().collect();
                        held.remove(&key).expect("the state has not changed")
                    })
                });
            }
        }
        writer.write(path)
    }

    /// Goes on from a [saved state](Self::save_state). The frozen weights and the settings stay as they are.
    ///
    /// Every rank must load it. If the file does not fit the model or the optimizer, nothing changes.
    /// Burn reads an optimizer's state back only in f32, so any other type is refused.
    pub fn load_state(&mut self, path: &Path) -> Result<(), FileError> {
        let file = TensorFile::open(path)?;
        let number = |name: &str| file.indices(name).map(|values| values[0]);
        let has_scale = match number("version")? {
            1 => false,
            2 => true,
            3 => file.shape(SCALE).is_some(),
            other => return Err(FileError::value(path, "version", "1 to 3", other)),
        };
        let scale = if has_scale { read_scale(&file)? } else { LossScale::START };
        let has_estimate = self.config.optimizer.prodigy().is_some();
        let estimate = if has_estimate { read_estimate(&file)? } else { Estimate::START };
        let average = self.read_average(&file)?;
        let is_read_apart = |key: &str| match key {
            "version" | "steps" => true,
            SCALE => has_scale,
            ESTIMATE => has_estimate,
            _ => key.starts_with("weight/") || key.starts_with(AVERAGE),
        };
        let (steps, changing) = (number("steps")? as u64, self.changing());
        let shapes: Vec<_> = changing.iter().map(|(name, value)| (name.as_str(), value.shape())).collect();
        let weights = file.clone().renamed(|name| name.strip_prefix("weight/").map(Into::into))?;
        weights.check(shapes.iter().map(|(name, shape)| (*name, shape.as_slice())))?;

        let mut stored: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for key in file.names().filter(|key| !is_read_apart(key)) {
            let owner = key.split('/').nth(1).filter(|owner| weights.shape(owner).is_some());
            let owner = owner
                .ok_or_else(|| FileError::value(path, key, "the state of a weight", "another tensor"))?;
            stored.entry(owner).or_default().push(key);
        }
        let (mut values, mut states) = (HashMap::new(), HashMap::new());
        for (name, own) in &changing {
            let data = weights.data(name)?;
            if data.dtype() != own.dtype() {
                return Err(FileError::value(
                    path,
                    name,
                    format!("{:?}", own.dtype()),
                    format!("{:?}", data.dtype()),
                ));
            }
            values.insert(name.as_str(), AnyTensor::from_data_as_stored(data, &self.device));
            if let Some(keys) = stored.get(name.as_str()) {
                states.insert(name.clone(), self.read_state(&file, name, own, keys)?);
            }
        }
        self.model = params::map(self.model.clone(), |name, own| {
            values.remove(name).map(|value| value.in_place_of(own))
        });
        (self.states, self.steps, self.scale) = (states, steps, self.scale.and(Some(scale)));
        (self.estimate, self.average) = (estimate, average);
        Ok(())
    }

    fn version(&self) -> i64 {
        let optimizer = &self.config.optimizer;
        if self.config.ema_decay.is_some()
            || optimizer.prodigy().is_some()
            || optimizer.stored_dtype() != DType::F32
        {
            3
        } else {
            1 + i64::from(self.scale.is_some())
        }
    }

    /// The file must have an average for just those weights for which the trainer keeps one.
    fn read_average(&self, file: &TensorFile) -> Result<Average, FileError> {
        let stored = file.clone().renamed(|name| name.starts_with(AVERAGE).then(|| name.into()))?;
        let own = &self.average.0;
        let shapes =
            Vec::from_iter(own.iter().map(|(name, average)| (format!("{AVERAGE}{name}"), average.shape())));
        stored.check(shapes.iter().map(|(key, shape)| (key.as_str(), shape.as_slice())))?;
        let mut average = Average::default();
        for ((name, own), (key, _)) in own.iter().zip(&shapes) {
            let data = stored.data(key)?.convert_dtype(own.dtype());
            average.0.insert(name.clone(), AnyTensor::from_data_as_stored(data, &own.device()));
        }
        Ok(average)
    }

    /// The parts of a state are the same in every step and every group.
    fn rule(&self) -> Arc<dyn Rule> {
        self.config.optimizer.rule(self.estimate, self.estimate.distance)
    }

    fn changing(&self) -> Vec<(String, AnyTensor)> {
        let mut values = params::values(&self.model);
        values.retain(|(name, value)| value.is_trainable() || self.buffers.contains(name));
        values
    }

    /// The file's entries for the optimizer's state of one weight.
    fn parts(&self, name: &str, state: &State) -> Vec<(String, TensorData)> {
        let parts = self.rule().flatten(state);
        let tensors = parts.tensors.into_iter().map(|(part, data)| (format!("tensor/{name}/{part}"), data));
        let scalars = parts.scalars.into_iter().map(|(part, scalar)| match scalar {
            Scalar::Int(value) => (format!("number/{name}/{part}"), TensorData::from([value])),
            Scalar::UInt(value) => (format!("number/{name}/{part}"), TensorData::from([value])),
            Scalar::Float(value) => (format!("number/{name}/{part}"), TensorData::from([value])),
            Scalar::Bool(value) => (format!("flag/{name}/{part}"), TensorData::from([i64::from(value)])),
        });
        tensors.chain(scalars).collect()
    }

    fn read_state(
        &self,
        file: &TensorFile,
        name: &str,
        weight: &AnyTensor,
        keys: &[&str],
    ) -> Result<State, FileError> {
        let refuse = || {
            let found = format!("the parts {}", keys.join(", "));
            FileError::value(file.path(), name, "the state of this trainer's optimizer", found)
        };
        let rank = Some(weight.shape().len()).filter(|rank| (2..=4).contains(rank)).unwrap_or(1);
        let (optimizer, values) = (&self.config.optimizer, weight.shape().iter().product());
        let (mut tensors, mut scalars) = (Vec::new(), BTreeMap::new());
        for key in keys {
            let (data, fields) = (file.data(key)?, Vec::from_iter(key.splitn(3, '/')));
            let scalar = match (&fields[..], data.dtype()) {
                (["tensor", ..], dtype) if dtype != optimizer.stored_dtype() => {
                    if [dtype, optimizer.stored_dtype()].contains(&DType::U8) {
                        return Err(refuse());
                    }
                    let expected = "F32, the only type in which Burn reads an optimizer's state back";
                    return Err(FileError::value(file.path(), key, expected, format!("{dtype:?}")));
                }
                (["tensor", _, part], _)
                    if data.shape().len() <= rank && optimizer.has_part_like(&data, values) =>
                {
                    tensors.push((part.to_string(), data));
                    continue;
                }
                (["number", _, _], DType::I64) => data.iter().next().map(Scalar::Int),
                (["number", _, _], DType::U64) => data.iter().next().map(Scalar::UInt),
                (["number", _, _], DType::F64) => data.iter().next().map(Scalar::Float),
                (["flag", _, _], DType::I64) => {
                    data.iter::<i64>().next().map(|value| Scalar::Bool(value != 0))
                }
                _ => None,
            };
            let scalar = scalar.ok_or_else(refuse)?;
            scalars.insert(fields[2].to_owned(), scalar);
        }
        let mut source = StateSource::new(scalars);
        tensors.into_iter().for_each(|(part, data)| source.insert_tensor(part, data));
        let state = self.rule().unflatten(rank, &mut source, &self.device.clone().without_autodiff());
        // An optimizer takes the parts that it knows and says nothing of the rest.
        state.filter(|state| self.parts(name, state).len() == keys.len()).ok_or_else(refuse)
    }
}

fn read_estimate(file: &TensorFile) -> Result<Estimate, FileError> {
    let data = file.data(ESTIMATE)?;
    match data.as_slice::<f64>() {
        Ok(&[distance, progress, steps])
            if distance > 0.0 && steps >= 0.0 && (distance + progress + steps).is_finite() =>
        {
            Ok(Estimate { distance, progress, steps: steps as u64 })
        }
        _ => {
            let expected = "a positive distance, its numerator and a count of steps, in F64";
            Err(FileError::value(file.path(), ESTIMATE, expected, "other numbers"))
        }
    }
}

fn read_scale(file: &TensorFile) -> Result<LossScale, FileError> {
    let numbers = file.indices(SCALE)?;
    let expected =
        "an exponent up to 32, fewer than 2000 steps since it changed, and a count of skipped steps";
    let scale = numbers[..].try_into().ok().and_then(LossScale::restore);
    scale.ok_or_else(|| {
        FileError::value(file.path(), SCALE, expected, format!("{:?}", &numbers[..numbers.len().min(4)]))
    })
}
