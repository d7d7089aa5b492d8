//! What a file's header, or the PEFT config beside it, says about its adapters.

use std::collections::BTreeMap;

use gradzoo_common::files::{FileError, JsonFile, StoredFile};
use serde_json::{Map, Value};

/// The PEFT config of each component, by its prefix. That of a PEFT folder has none.
pub(crate) struct Settings(BTreeMap<String, Map<String, Value>>);

/// How one layer's adapter is applied.
#[derive(Default)]
pub(crate) struct LayerSettings {
    pub(crate) alpha: Option<f64>,
    /// Whether alpha is divided by the root of the rank.
    pub(crate) is_rank_stabilised: bool,
    pub(crate) has_magnitudes: bool,
}

impl Settings {
    pub(crate) fn of(file: &StoredFile) -> Result<Self, FileError> {
        let mut configs: BTreeMap<String, Map<String, Value>> = BTreeMap::new();
        if let Some(alpha) = file.metadata.get("ss_network_alpha").and_then(|alpha| alpha.parse::<f64>().ok())
        {
            configs.entry("lora_".to_owned()).or_default().insert("alpha".to_owned(), alpha.into());
        }
        let beside = file.path.with_file_name("adapter_config.json");
        let is_peft = file.tensors.keys().any(|name| name.starts_with("base_model."))
            || file.path.file_stem().is_some_and(|stem| stem == "adapter_model");
        if is_peft && beside.is_file() {
            configs.insert(String::new(), JsonFile::open(&beside)?.keys().clone());
        }
        if let Some(text) = file.metadata.get("lora_adapter_metadata") {
            let keys: Map<String, Value> = serde_json::from_str(text).map_err(|error| {
                FileError::value(&file.path, "lora_adapter_metadata", "a JSON object", error)
            })?;
            for (key, value) in keys {
                let (component, key) = key.split_at(key.find('.').map_or(0, |dot| dot + 1));
                configs.entry(component.to_owned()).or_default().insert(key.to_owned(), value);
            }
        }
        Ok(Self(configs))
    }

    /// `layer` is as the file names it.
    pub(crate) fn of_layer(&self, layer: &str) -> LayerSettings {
        let component = &layer[..layer.find('.').map_or(0, |dot| dot + 1)];
        let prefixes = [component, "", "lora_"].into_iter().filter(|prefix| layer.starts_with(prefix));
        let Some(config) = prefixes.into_iter().find_map(|prefix| self.0.get(prefix)) else {
            return LayerSettings::default();
        };
        let is_set = |key: &str| config.get(key) == Some(&Value::Bool(true));
        let alpha = special_alpha(config, layer).or(config.get("lora_alpha")).or(config.get("alpha"));
        LayerSettings {
            alpha: alpha.and_then(Value::as_f64),
            is_rank_stabilised: is_set("use_rslora"),
            has_magnitudes: is_set("use_dora"),
        }
    }
}

/// PEFT's keys are regular expressions for the end of a name. Those that are plain names are followed.
fn special_alpha<'a>(config: &'a Map<String, Value>, layer: &str) -> Option<&'a Value> {
    let patterns = config.get("alpha_pattern")?.as_object()?;
    let mut ends =
        [0].into_iter().chain(layer.match_indices('.').map(|(dot, _)| dot + 1)).map(|at| &layer[at..]);
    ends.find_map(|end| {
        let escaped = end.replace('.', "\\.");
        [end, &escaped].iter().find_map(|key| {
            let forms = [(*key).to_owned(), format!("^{key}"), format!(".*{key}"), format!(".*\\.{key}")];
            forms.iter().find_map(|form| patterns.get(form))
        })
    })
}
