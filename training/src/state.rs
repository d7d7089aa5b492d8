//! A trainer's state in a file. `docs/techniques.md` gives the format.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use burn::module::Module;
use burn::optim::StateSource;
use burn::store::burn_pack::Scalar;
use burn::tensor::{DType, TensorData};
use gradzoo_ops::files::{FileError, TensorFile, TensorWriter};
use gradzoo_ops::{AnyTensor, params};

use crate::Trainer;
use crate::optimizer::State;
use crate::scaling::LossScale;

/// Version 2 is version 1 with a loss scale, and is written only if there is one.
const SCALE: &str = "loss_scale";

/// What the steps of a [`Trainer`] change, as it was at one time.
pub struct Snapshot {
    values: HashMap<String, AnyTensor>,
    states: HashMap<String, State>,
    steps: u64,
    scale: Option<LossScale>,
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
        Snapshot { values, states: self.states.clone(), steps: self.steps, scale: self.scale }
    }

    /// Goes back to a snapshot of this trainer. Every rank must.
    pub fn rewind(&mut self, mut snapshot: Snapshot) {
        self.model =
            params::map(self.model.clone(), |name, own| Some(snapshot.values.remove(name)?.in_place_of(own)));
        (self.states, self.steps, self.scale) = (snapshot.states, snapshot.steps, snapshot.scale);
    }

    /// Saves what the steps have changed: the trainable weights, the running statistics, the optimizer's state, the
    /// loss scale and the number of steps. All of it is kept by name. It is the same on every rank, so one is enough.
    pub fn save_state(&self, path: &Path) -> Result<(), FileError> {
        let mut numbers =
            vec![("version", vec![1 + i64::from(self.scale.is_some())]), ("steps", vec![self.steps as i64])];
        numbers.extend(self.scale.map(|scale| (SCALE, scale.numbers().to_vec())));
        // The parts of one weight that are still to be written.
        let held = RefCell::new(HashMap::new());
        let (changing, mut writer) = (self.changing(), TensorWriter::default());
        for (name, values) in numbers {
            let shape = [values.len()];
            writer.add(name, DType::I64, &shape, move || TensorData::new(values, shape));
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
        let (scale, header): (_, &[_]) = match number("version")? {
            1 => (LossScale::START, &["version", "steps"]),
            2 => (read_scale(&file)?, &["version", "steps", SCALE]),
            other => return Err(FileError::value(path, "version", "1 or 2", other)),
        };
        let (steps, changing) = (number("steps")? as u64, self.changing());
        let shapes: Vec<_> = changing.iter().map(|(name, value)| (name.as_str(), value.shape())).collect();
        let weights = file.clone().renamed(|name| name.strip_prefix("weight/").map(Into::into))?;
        weights.check(shapes.iter().map(|(name, shape)| (*name, shape.as_slice())))?;

        let mut stored: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for key in file.names().filter(|key| !(key.starts_with("weight/") || header.contains(key))) {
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
        Ok(())
    }

    fn changing(&self) -> Vec<(String, AnyTensor)> {
        let mut values = params::values(&self.model);
        values.retain(|(name, value)| value.is_trainable() || self.buffers.contains(name));
        values
    }

    /// The file's entries for the optimizer's state of one weight.
    fn parts(&self, name: &str, state: &State) -> Vec<(String, TensorData)> {
        let parts = self.config.optimizer.rule().flatten(state);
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
        let (mut tensors, mut scalars) = (Vec::new(), BTreeMap::new());
        for key in keys {
            let (data, fields) = (file.data(key)?, Vec::from_iter(key.splitn(3, '/')));
            let scalar = match (&fields[..], data.dtype()) {
                (["tensor", ..], dtype) if dtype != DType::F32 => {
                    let expected = "F32, the only type in which Burn reads an optimizer's state back";
                    return Err(FileError::value(file.path(), key, expected, format!("{dtype:?}")));
                }
                (["tensor", _, part], _) if data.shape().len() <= rank => {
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
        let state = self.config.optimizer.rule().unflatten(
            rank,
            &mut source,
            &self.device.clone().without_autodiff(),
        );
        // An optimizer takes the parts that it knows and says nothing of the rest.
        state.filter(|state| self.parts(name, state).len() == keys.len()).ok_or_else(refuse)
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
