//! Saving a model's adapters.

use std::collections::BTreeMap;
use std::path::Path;

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{DType, Tensor, TensorData};
use gradzoo_ops::AnyTensor;
use gradzoo_ops::files::{FileError, TensorWriter, write_json};
use gradzoo_ops::params::ModulePath;
use serde_json::{Map, Value, json};

use super::{DIFFUSERS_CONFIG, Dialect, PEFT_CONFIG, PEFT_PREFIX, VERSION, keys, settings, split_component};
use crate::adapter::{DOWN, MAGNITUDE, UP};
use crate::dora;
use crate::factors::Factors;
use crate::scale::Scale;

/// Saves all adapters of `model`, in f32. Each file is replaced atomically.
pub fn save<M: Module>(model: &M, path: &Path, dialect: Dialect) -> Result<(), FileError> {
    let mut found = Collector::default();
    model.visit(&mut found);
    if found.adapters.is_empty() {
        return Err(FileError::malformed(path, "a model with adapters to save", "none"));
    }
    check_dialect(model, path, dialect)?;
    // These two dialects are loaded into a pipeline, and PEFT's into the module itself.
    if dialect != Dialect::Peft {
        let alone = keys::lone_component(found.layers.iter().map(String::as_str));
        for layer in found.layers.iter_mut().chain(found.adapters.iter_mut().map(|(layer, _)| layer)) {
            *layer = keys::qualified(alone, layer);
        }
    }
    let mut by_component: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (layer, factors) in &found.adapters {
        let (component, within) = split_component(layer);
        by_component.entry(component).or_default().push((within, factors));
    }
    match dialect {
        Dialect::Kohya => kohya(&found).write(path),
        Dialect::Diffusers => diffusers(&by_component).write(path),
        Dialect::Peft => {
            by_component.iter().try_for_each(|(component, layers)| peft(path, *component, layers))
        }
    }
}

/// Refuses DoRA that only kohya's form can hold: with a magnitude for each input, or on some adapters of a component.
pub fn check_dialect<M: Module>(model: &M, path: &Path, dialect: Dialect) -> Result<(), FileError> {
    if dialect == Dialect::Kohya {
        return Ok(());
    }
    let (mut found, mut first_of_component) = (Collector::default(), BTreeMap::new());
    model.visit(&mut found);
    for (layer, Factors { magnitude, .. }) in &found.adapters {
        let is_dora = *first_of_component.entry(split_component(layer).0).or_insert(magnitude.is_some());
        let oddity = match magnitude {
            Some(magnitude) if dora::is_by_column(&magnitude.shape()) => "a magnitude for each input",
            _ if is_dora != magnitude.is_some() => "DoRA beside plain LoRA",
            _ => continue,
        };
        let expected = format!("an adapter that the form of {dialect} can hold");
        return Err(FileError::value(path, layer, expected, format!("{oddity}, which only kohya's can")));
    }
    Ok(())
}

type Layers<'a> = Vec<(&'a str, &'a Factors)>;

fn diffusers(by_component: &BTreeMap<Option<&str>, Layers<'_>>) -> TensorWriter<'static> {
    let (mut writer, mut header) = (new_writer(), Map::new());
    for (component, layers) in by_component {
        let prefix = component.map(|name| format!("{name}.")).unwrap_or_default();
        // transformers 5 passes over a magnitude without this ending, in silence.
        let ending = if prefix.starts_with("text_encoder") { ".weight" } else { "" };
        for (path, factors) in layers {
            add(&mut writer, format!("{prefix}{path}.{DOWN}"), &factors.down, 1.0);
            add(&mut writer, format!("{prefix}{path}.{UP}"), &factors.up, factors.scale);
            add_magnitude(&mut writer, format!("{prefix}{path}.{MAGNITUDE}{ending}"), factors);
        }
        let described = Vec::from_iter(
            layers.iter().map(|(path, factors)| (*path, factors.rank(), factors.rank() as f64)),
        );
        header.extend(
            settings::describe(&described, is_dora(layers))
                .into_iter()
                .map(|(key, value)| (format!("{prefix}{key}"), value)),
        );
    }
    writer.note(DIFFUSERS_CONFIG, Value::Object(header));
    writer
}

fn kohya(found: &Collector) -> TensorWriter<'static> {
    let is_sdxl = found
        .layers
        .iter()
        .any(|layer| layer.starts_with("unet.add_embedding.") || layer.starts_with("text_encoder_2."));
    let (original, mut writer) =
        (keys::original_names(found.layers.iter().map(String::as_str)), new_writer());
    // diffusers loses the alphas of some kinds of layer if they differ. So all get the highest, and the rest is folded in.
    let alpha = found.adapters.iter().map(|(_, factors)| factors.alpha().abs()).fold(1e-6, f64::max) as f32;
    for (layer, factors) in &found.adapters {
        let stem = match split_component(layer) {
            (Some("unet"), path) => {
                format!("unet.{}", original.of(path).filter(|_| is_sdxl).as_deref().unwrap_or(path))
            }
            (Some("text_encoder"), path) => format!("{}.{path}", if is_sdxl { "te1" } else { "te" }),
            (Some(_), path) => format!("te2.{path}"),
            (None, path) => path.to_owned(),
        };
        let stem = format!("lora_{}", stem.replace('.', "_"));
        add(&mut writer, format!("{stem}.lora_down.weight"), &factors.down, 1.0);
        add(&mut writer, format!("{stem}.lora_up.weight"), &factors.up, factors.alpha() / f64::from(alpha));
        if let Some(magnitude) = &factors.magnitude {
            add(&mut writer, format!("{stem}{}", keys::DORA_SCALE), magnitude, 1.0);
        }
        writer.add(&format!("{stem}.alpha"), DType::F32, &[], move || TensorData::from([alpha]));
    }
    writer.note("ss_network_module", "networks.lora");
    writer
}

fn peft(root: &Path, component: Option<&str>, layers: &Layers<'_>) -> Result<(), FileError> {
    let (folder, mut writer) = (root.join(component.unwrap_or("")), new_writer());
    for (path, factors) in layers {
        // PEFT matches keys exactly, and passes over the others. transformers 4 has this level in the encoder without a
        // projection and transformers 5 has not, so the file has both spellings.
        let short = path.strip_prefix("text_model.").filter(|_| component == Some("text_encoder"));
        for path in short.into_iter().chain([*path]) {
            add(&mut writer, format!("{PEFT_PREFIX}{path}.{DOWN}"), &factors.down, 1.0);
            add(&mut writer, format!("{PEFT_PREFIX}{path}.{UP}"), &factors.up, 1.0);
            add_magnitude(&mut writer, format!("{PEFT_PREFIX}{path}.{MAGNITUDE}"), factors);
        }
    }
    let described =
        Vec::from_iter(layers.iter().map(|(path, factors)| (*path, factors.rank(), factors.alpha())));
    let mut config = settings::describe(&described, is_dora(layers));
    config.insert("peft_type".to_owned(), json!("LORA"));
    write_json(&folder.join(PEFT_CONFIG), &config.into())?;
    writer.write(&folder.join("adapter_model.safetensors"))
}

fn new_writer() -> TensorWriter<'static> {
    let mut writer = TensorWriter::default();
    writer.note("format", "pt");
    writer.note(VERSION, 1);
    writer
}

fn add(writer: &mut TensorWriter<'static>, key: String, factor: &AnyTensor, scale: f64) {
    let factor = factor.without_autodiff();
    writer.add(&key, DType::F32, &factor.shape(), move || (factor.cast(DType::F32) * scale).to_data());
}

fn is_dora(layers: &Layers<'_>) -> bool {
    layers.iter().any(|(_, factors)| factors.magnitude.is_some())
}

/// In PEFT's shape: `[out]` for a linear layer, and `[1, out, 1…]` for a convolution.
fn add_magnitude(writer: &mut TensorWriter<'static>, key: String, factors: &Factors) {
    let Some(magnitude) = &factors.magnitude else { return };
    let mut shape = magnitude.shape();
    if shape.len() == 2 {
        shape.pop();
    } else {
        shape.swap(0, 1);
    }
    add(writer, key, &magnitude.without_autodiff().reshape(&shape), 1.0);
}

#[derive(Default)]
struct Collector {
    path: ModulePath,
    /// The path of every module that has a `weight`.
    layers: Vec<String>,
    adapters: Vec<(String, Factors)>,
    /// Those since the last layer. An adapter has its scale after its factors.
    factors: Vec<AnyTensor>,
}

impl ModuleVisitor for Collector {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.enter(name, container);
        if let (Some(scale), Some(layer), [down, up, rest @ ..]) =
            (Scale::entered(name, container), self.layers.last(), &self.factors[..])
        {
            let magnitude = rest.first().cloned();
            self.adapters
                .push((layer.clone(), Factors { down: down.clone(), up: up.clone(), scale, magnitude }));
        }
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let name = self.path.name();
        if [DOWN, UP, MAGNITUDE].iter().any(|part| name.ends_with(part)) {
            self.factors.push(param.base().into());
        } else if let Some(layer) = name.strip_suffix("weight") {
            self.layers.push(layer.trim_end_matches('.').to_owned());
            self.factors.clear();
        }
    }
}
