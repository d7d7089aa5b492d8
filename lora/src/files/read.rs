//! Reading adapters. Every tensor must find its layer, or none is used.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use burn::tensor::Device;
use gradzoo_ops::files::{FileError, JsonFile, Mismatch, TensorFile};
use gradzoo_ops::{AnyTensor, stats};
use serde_json::{Map, Value};

use super::keys::{self, Directory, Part};
use super::settings::Settings;
use super::{COMPONENTS, DIFFUSERS_CONFIG, Dialect, PEFT_CONFIG, VERSION, split_component};
use crate::factors::{Factors, Layer};

/// One file, or one for each component.
#[derive(Debug)]
pub(crate) struct Stored(Vec<Source>);

#[derive(Debug)]
struct Source {
    tensors: TensorFile,
    /// What its keys lack in front: a component and a dot, or nothing.
    prefix: String,
    /// By component, or under the empty name for all.
    settings: BTreeMap<String, Settings>,
}

/// A layer's keys, in the order of [`Part`].
type Keys<'a> = [Option<&'a str>; 4];

impl Stored {
    pub(crate) fn open(path: &Path) -> Result<Self, FileError> {
        if !path.is_dir() {
            return if path.file_stem().is_some_and(|stem| stem == "adapter_model") {
                Self::open_peft(path.parent().unwrap_or(Path::new("")))
            } else {
                Ok(Self(vec![Source::of_file(path)?]))
            };
        }
        if path.join(PEFT_CONFIG).exists() {
            return Self::open_peft(path);
        }
        let components =
            COMPONENTS.iter().filter(|component| path.join(component).join(PEFT_CONFIG).exists());
        let sources: Vec<_> = components
            .map(|name| Source::of_peft(&path.join(name), format!("{name}.")))
            .collect::<Result<_, _>>()?;
        if !sources.is_empty() {
            return Ok(Self(sources));
        }
        let usual = [Dialect::Diffusers, Dialect::Kohya, Dialect::Peft].map(Dialect::file_name);
        match usual
            .iter()
            .chain(&["pytorch_lora_weights.bin", "lora.safetensors"])
            .map(|name| path.join(name))
            .find(|path| path.exists())
        {
            Some(found) => Self::open(&found),
            None => Err(FileError::malformed(
                path,
                format!("a folder with `{}` or `{PEFT_CONFIG}`", usual[0]),
                "neither; name the file itself",
            )),
        }
    }

    pub(crate) fn open_peft(folder: &Path) -> Result<Self, FileError> {
        Ok(Self(vec![Source::of_peft(folder, String::new())?]))
    }

    pub(crate) fn files(&self) -> Vec<&Path> {
        self.0.iter().map(|source| source.tensors.path()).collect()
    }

    pub(crate) fn has_magnitudes(&self) -> bool {
        self.0.iter().flat_map(|source| source.tensors.names()).any(keys::is_magnitude)
    }

    pub(crate) fn is_residual(&self) -> bool {
        self.0.iter().flat_map(|source| source.settings.values()).any(|settings| settings.residual.is_some())
    }

    /// The factors of those `layers` of `component` that have some.
    ///
    /// With `is_lenient` it also returns the keys that it has left out, where it would otherwise refuse them.
    pub(crate) fn read(
        &self,
        layers: Vec<Layer>,
        component: &str,
        is_lenient: bool,
        weights: &HashMap<String, AnyTensor>,
    ) -> Result<Read, FileError> {
        let directory = Directory::new(&Vec::from_iter(layers.iter().map(|layer| layer.path.as_str())));
        let (mut found, mut left_out) = (BTreeMap::new(), Vec::new());
        for source in &self.0 {
            let (assigned, mut unused) = source.assign(&directory, component)?;
            if is_lenient {
                unused.retain(|key| !key.starts_with(keys::BUNDLED));
                let is_there =
                    |encoder| layers.iter().any(|layer| split_component(&layer.path).0 == Some(encoder));
                let encoder_of =
                    |key: &str| keys::text_encoder_of(&format!("{}{}", source.prefix, keys::parse(key)?.0));
                // An encoder has its tables, so an adapter on one of those would change the result.
                let is_lacking =
                    |key: &str| encoder_of(key).is_some_and(is_there) && !key.contains("_embedding");
                left_out.extend(unused.extract_if(.., |key| is_lacking(key)).map(String::from));
            }
            if !unused.is_empty() {
                let mismatches = unused.into_iter().map(|key| Mismatch::Unused(key.to_owned())).collect();
                return Err(FileError::Tensors { path: source.tensors.path().to_owned(), mismatches });
            }
            if assigned.is_empty() {
                return Err(FileError::malformed(source.tensors.path(), "adapter tensors", "none"));
            }
            for (index, keys) in assigned {
                let layer = &layers[index];
                found.insert(index, source.factors(layer, keys, component, &weights[&layer.weight])?);
            }
        }
        let layers = layers.into_iter().enumerate();
        Ok(Read {
            adapters: layers.filter_map(|(index, layer)| Some((layer, found.remove(&index)?))).collect(),
            left_out,
        })
    }
}

pub(crate) struct Read {
    pub(crate) adapters: Vec<(Layer, Factors)>,
    pub(crate) left_out: Vec<String>,
}

impl Source {
    fn of_peft(folder: &Path, prefix: String) -> Result<Self, FileError> {
        let json = JsonFile::open(&folder.join(PEFT_CONFIG))?;
        let [new, old] = ["adapter_model.safetensors", "adapter_model.bin"].map(|name| folder.join(name));
        let source = Self::of_file(if !new.exists() && old.exists() { &old } else { &new })?;
        let settings = Settings::parse(&json, source.tensors.metadata(VERSION).is_some())?;
        let has_magnitudes = source.tensors.names().any(keys::is_magnitude);
        if settings.is_dora == Some(true) && !has_magnitudes {
            return Err(json.refuse("use_dora", "false, since the adapters have no magnitudes"));
        }
        Ok(Self { prefix, settings: BTreeMap::from([(String::new(), settings)]), ..source })
    }

    fn of_file(path: &Path) -> Result<Self, FileError> {
        let tensors = TensorFile::open_any(path)?;
        if let Some(version) = tensors.metadata(VERSION).filter(|version| *version != "1") {
            return Err(FileError::value(path, VERSION, "1", version));
        }
        if let Some((key, method)) = tensors.names().find_map(|key| Some((key, keys::foreign(key)?))) {
            return Err(FileError::value(
                path,
                key,
                "LoRA or DoRA",
                format!("{method}, which is not supported"),
            ));
        }
        if tensors.names().next().is_none() {
            return Err(FileError::malformed(path, "adapter tensors", "no tensors"));
        }
        let entries: Map<String, Value> =
            serde_json::from_str(tensors.metadata(DIFFUSERS_CONFIG).unwrap_or("{}"))
                .map_err(|error| FileError::value(path, DIFFUSERS_CONFIG, "a JSON object", error))?;
        let mut by_component: BTreeMap<&str, Map<String, Value>> = BTreeMap::new();
        for (key, value) in &entries {
            let (component, key) = split_component(key);
            by_component.entry(component.unwrap_or("")).or_default().insert(key.to_owned(), value.clone());
        }
        let parse = |(component, keys): (&str, Map<_, _>)| {
            Ok((
                component.to_owned(),
                Settings::parse(
                    &JsonFile::from_value(path, keys.into())?,
                    tensors.metadata(VERSION).is_some(),
                )?,
            ))
        };
        let settings = by_component.into_iter().map(parse).collect::<Result<_, FileError>>()?;
        Ok(Self { tensors, prefix: String::new(), settings })
    }

    /// The keys of each layer that has some, by its index, and the keys that are of no layer.
    fn assign(
        &self,
        directory: &Directory,
        component: &str,
    ) -> Result<(BTreeMap<usize, Keys<'_>>, Vec<&str>), FileError> {
        let (mut assigned, mut unused) = (BTreeMap::<_, Keys>::new(), Vec::new());
        for key in self.tensors.names() {
            let place = keys::parse(key).and_then(|(stem, part)| {
                Some((directory.find(&format!("{}{stem}", self.prefix), component)?, part))
            });
            let Some((index, part)) = place else {
                unused.push(key);
                continue;
            };
            if let Some(other) = assigned.entry(index).or_default()[part as usize].replace(key)
                && !self.is_second_spelling(key, other)?
            {
                return Err(FileError::value(
                    self.tensors.path(),
                    key,
                    "one tensor for this place",
                    format!("`{other}` too"),
                ));
            }
        }
        Ok((assigned, unused))
    }

    /// Whether the two keys are one tensor as transformers 4 and 5 name it.
    fn is_second_spelling(&self, key: &str, other: &str) -> Result<bool, FileError> {
        let is_same_name = key.replace("text_model.", "") == other.replace("text_model.", "");
        Ok(is_same_name && self.tensors.data(key)? == self.tensors.data(other)?)
    }

    fn factors(
        &self,
        layer: &Layer,
        keys: Keys<'_>,
        component: &str,
        weight: &AnyTensor,
    ) -> Result<Factors, FileError> {
        let (file, path, device) = (&self.tensors, self.tensors.path(), &weight.device().without_autodiff());
        let [Some(down), Some(up), _, magnitude] = keys else {
            let key = keys.into_iter().flatten().next().unwrap_or_default();
            let missing = if keys[Part::Down as usize].is_none() { "down" } else { "up" };
            return Err(FileError::value(
                path,
                key,
                "both matrices of its layer",
                format!("the {missing} matrix missing"),
            ));
        };
        let (own_component, within) = split_component(&layer.path);
        // A model that is one component alone takes the settings of the one that the file is about.
        let only =
            self.settings.values().next().filter(|_| self.settings.len() == 1 && own_component.is_none());
        let settings =
            self.settings.get(own_component.unwrap_or(component)).or(self.settings.get("")).or(only);
        let stored_rank = file.shape(down).and_then(|shape| shape.first().copied()).unwrap_or(1).max(1);
        let (rank, scale) = settings.map_or((stored_rank, 1.0), |settings| settings.of(within));

        let read = |key: &str, shape: &[usize]| {
            // A linear layer and a 1×1 convolution take each other's adapters.
            let bare = |shape: &[usize]| {
                shape[..if shape.iter().skip(2).all(|&size| size == 1) {
                    shape.len().min(2)
                } else {
                    shape.len()
                }]
                    .to_vec()
            };
            let found = file.shape(key).unwrap_or_default();
            if bare(&found) != bare(shape) {
                return Err(FileError::value(
                    path,
                    key,
                    format!("the shape {shape:?}"),
                    format!("{found:?}"),
                ));
            }
            self.finite(key, shape, device)
        };
        let shapes = layer.factor_shapes(rank);
        let (down, up) = (read(down, &shapes[0])?, read(up, &shapes[1])?);
        if settings
            .and_then(|settings| settings.is_dora)
            .is_some_and(|is_dora| is_dora != magnitude.is_some())
        {
            let expected = "a magnitude if `use_dora` is true, and otherwise none";
            let found = if magnitude.is_some() { "one" } else { "none" };
            return Err(FileError::value(path, &layer.path, expected, found));
        }
        let magnitude = magnitude.map(|key| self.magnitude(key, layer, device)).transpose()?;
        if let Some(residual) = settings.and_then(|settings| settings.residual) {
            if magnitude.is_some() {
                return Err(FileError::value(
                    path,
                    "init_lora_weights",
                    "no PiSSA or OLoRA under DoRA",
                    "one",
                ));
            }
            let factors = layer.matrix(weight).and_then(|matrix| residual.convert(matrix, &down, &up, scale));
            let Some([down, up]) = factors else {
                let expected = "a linear layer with a part that the adapter can have begun as";
                return Err(FileError::value(
                    path,
                    &layer.path,
                    expected,
                    format!("the shape {:?}", layer.shape),
                ));
            };
            return Ok(Factors { down, up, scale, magnitude });
        }
        let Some(key) = keys[Part::Alpha as usize] else {
            return Ok(Factors { down, up, scale, magnitude });
        };
        let data = file.data(key)?;
        let is_number = data.num_elements() == 1 && (data.dtype().is_float() || data.dtype().is_int());
        match is_number.then(|| data.iter::<f64>().sum::<f64>()).filter(|alpha| alpha.is_finite()) {
            Some(alpha) => Ok(Factors { down, up, scale: alpha / rank as f64, magnitude }),
            None => Err(FileError::value(path, key, "one finite number", "something else")),
        }
    }

    fn magnitude(&self, key: &str, layer: &Layer, device: &Device) -> Result<AnyTensor, FileError> {
        let (found, mut shape) = (self.tensors.shape(key).unwrap_or_default(), layer.magnitude_shape());
        // PEFT has the outputs of a convolution second. In kohya's form, that is the place of the inputs.
        if key.ends_with(keys::DORA_SCALE) && found.starts_with(&[1, layer.shape[1]]) {
            (shape[0], shape[1]) = (1, layer.shape[1]);
        }
        let long_sides = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&side| side != 1));
        if long_sides(&found) != long_sides(&shape) {
            let expected = format!("DoRA's magnitude of the shape {shape:?}");
            return Err(FileError::value(self.tensors.path(), key, expected, format!("{found:?}")));
        }
        self.finite(key, &shape, device)
    }

    fn finite(&self, key: &str, shape: &[usize], device: &Device) -> Result<AnyTensor, FileError> {
        let tensor = self.tensors.floats(key, device)?.reshape(shape);
        if stats::norm(&tensor).is_finite() {
            Ok(tensor)
        } else {
            Err(FileError::value(self.tensors.path(), key, "finite numbers", "a NaN or an infinity"))
        }
    }
}
