//! PEFT's settings, which diffusers keeps in its files' headers too.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use gradzoo_ops::files::{FileError, JsonFile};
use regex::{Regex, RegexBuilder};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::residual::Residual;

/// The most memory that one compiled pattern may take.
const PATTERN_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Settings {
    rank: ByLayer<NonZeroUsize>,
    alpha: ByLayer<f64>,
    /// Rank-stabilised LoRA divides alpha by the root of the rank.
    is_stabilised: bool,
    /// Whether they are DoRA, if the file says.
    pub(super) is_dora: Option<bool>,
    pub(super) residual: Option<Residual>,
}

#[derive(Debug)]
struct ByLayer<T> {
    usual: T,
    /// In the order in which they are tried.
    exceptions: Vec<(Regex, T)>,
}

/// The fields of PEFT's `LoraConfig` that may vary.
#[derive(Deserialize)]
struct Keys {
    r: NonZeroUsize,
    lora_alpha: f64,
    rank_pattern: Option<BTreeMap<String, NonZeroUsize>>,
    alpha_pattern: Option<BTreeMap<String, f64>>,
    use_rslora: Option<bool>,
    use_dora: Option<bool>,
}

impl Settings {
    /// In a file that `is_ours`, each pattern is the whole path of a layer.
    pub(super) fn parse(json: &JsonFile, is_ours: bool) -> Result<Self, FileError> {
        json.only_as_in(&json!({
            "peft_type": "LORA", "bias": "none", "use_qalora": false, "use_bdlora": false, "lora_bias": false,
            "fan_in_fan_out": false,
        }))?;
        for key in [
            "layer_replication",
            "alora_invocation_tokens",
            "arrow_config",
            "modules_to_save",
            "target_parameters",
            "trainable_token_indices",
            "kasa_config",
            "monteclora_config",
        ] {
            json.only(key, &[json!({}), json!([])])?;
        }
        let keys: Keys = json.parse()?;
        Ok(Self {
            rank: ByLayer::new(keys.r, keys.rank_pattern, json, "rank_pattern", is_ours)?,
            alpha: ByLayer::new(keys.lora_alpha, keys.alpha_pattern, json, "alpha_pattern", is_ours)?,
            residual: residual(json)?,
            is_dora: keys.use_dora,
            is_stabilised: keys.use_rslora == Some(true),
        })
    }

    /// The rank and the scale of the layer at `path` within its component.
    pub(super) fn of(&self, path: &str) -> (usize, f64) {
        let rank = self.rank.of(path).get();
        (rank, self.alpha.of(path) / if self.is_stabilised { (rank as f64).sqrt() } else { rank as f64 })
    }
}

/// Some ways to start an adapter also change the weight under it, and PEFT does that again when it loads one.
fn residual(json: &JsonFile) -> Result<Option<Residual>, FileError> {
    let Some(Value::String(start)) = json.keys().get("init_lora_weights") else { return Ok(None) };
    match start.to_lowercase().as_str() {
        "gaussian" | "eva" | "mica" | "nora" | "orthogonal" => Ok(None),
        "pissa" => Ok(Some(Residual::Pissa)),
        "olora" => Ok(Some(Residual::Olora)),
        _ => {
            let expected = "a start that leaves the base as it is, `pissa` or `olora`; PEFT converts others with \
                            `path_initial_model_for_weight_conversion`";
            Err(json.refuse("init_lora_weights", expected))
        }
    }
}

impl<T: Copy> ByLayer<T> {
    /// The `patterns` were read from this `key` of `json`.
    fn new(
        usual: T,
        patterns: Option<BTreeMap<String, T>>,
        json: &JsonFile,
        key: &str,
        is_ours: bool,
    ) -> Result<Self, FileError> {
        let (patterns, mut exceptions) = (patterns.unwrap_or_default(), Vec::new());
        for pattern in json.order_of(key) {
            let whole = if is_ours {
                format!("^{}$", regex::escape(&pattern))
            } else {
                format!(r"^(.*\.)?({pattern})$")
            };
            let regex = RegexBuilder::new(&whole).size_limit(PATTERN_BYTES).build();
            let regex = regex.map_err(|_| {
                FileError::value(json.path(), key, "regular expressions without lookaround", &pattern)
            })?;
            exceptions.extend(patterns.get(&pattern).map(|&value| (regex, value)));
        }
        Ok(Self { usual, exceptions })
    }

    /// As in PEFT, the first pattern that matches the end of the path wins. `text_model.` need not be in it.
    fn of(&self, path: &str) -> T {
        let short = path.strip_prefix("text_model.").unwrap_or(path);
        let found =
            self.exceptions.iter().find(|(pattern, _)| pattern.is_match(path) || pattern.is_match(short));
        found.map_or(self.usual, |(_, value)| *value)
    }
}

/// The settings for these layers, each with its rank and alpha.
pub(super) fn describe(layers: &[(&str, usize, f64)], is_dora: bool) -> Map<String, Value> {
    // PEFT takes whole numbers where it can, and names that end a path, so `text_model.` need not be there.
    let number = |value: f64| if value.fract() == 0.0 { json!(value as i64) } else { json!(value) };
    let name = |path: &str| path.replacen("text_model.", "", 1);
    let (_, usual_rank, usual_alpha) = layers.first().copied().unwrap_or(("", 1, 1.0));
    let ranks =
        layers.iter().filter(|layer| layer.1 != usual_rank).map(|layer| (name(layer.0), json!(layer.1)));
    let alphas =
        layers.iter().filter(|layer| layer.2 != usual_alpha).map(|layer| (name(layer.0), number(layer.2)));
    let entries = [
        ("r", json!(usual_rank)),
        ("lora_alpha", number(usual_alpha)),
        ("rank_pattern", Value::Object(ranks.collect())),
        ("alpha_pattern", Value::Object(alphas.collect())),
        ("target_modules", layers.iter().map(|layer| name(layer.0)).collect()),
    ];
    let dora = is_dora.then_some(("use_dora", json!(true)));
    entries.into_iter().chain(dora).map(|(key, value)| (key.to_owned(), value)).collect()
}
