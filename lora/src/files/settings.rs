//! PEFT's settings, which diffusers keeps in its files' headers too.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use gradzoo_ops::files::{FileError, JsonFile};
use serde::Deserialize;
use serde_json::{Map, Value, json};

#[derive(Debug)]
pub(super) struct Settings {
    rank: ByLayer<NonZeroUsize>,
    alpha: ByLayer<f64>,
    /// Rank-stabilised LoRA divides alpha by the root of the rank.
    is_stabilised: bool,
}

#[derive(Debug)]
struct ByLayer<T> {
    usual: T,
    exceptions: Vec<(String, T)>,
}

/// The fields of PEFT's `LoraConfig` that may vary.
#[derive(Deserialize)]
struct Keys {
    r: NonZeroUsize,
    lora_alpha: f64,
    rank_pattern: Option<BTreeMap<String, NonZeroUsize>>,
    alpha_pattern: Option<BTreeMap<String, f64>>,
    use_rslora: Option<bool>,
}

impl Settings {
    pub(super) fn parse(json: &JsonFile) -> Result<Self, FileError> {
        if json.keys().get("use_dora") == Some(&Value::Bool(true)) {
            return Err(FileError::value(
                json.path(),
                "use_dora",
                "plain LoRA",
                "DoRA, which is not supported",
            ));
        }
        json.only_as_in(&json!({
            "peft_type": "LORA", "bias": "none", "use_qalora": false, "use_bdlora": false, "lora_bias": false,
            "fan_in_fan_out": false, "use_dora": false,
        }))?;
        for key in ["layer_replication", "alora_invocation_tokens", "arrow_config", "modules_to_save"] {
            json.only(key, &[json!({}), json!([])])?;
        }
        let keys: Keys = json.parse()?;
        let refuse = |key| json.refuse(key, "names of layers, and no other regular expressions");
        Ok(Self {
            rank: ByLayer::new(keys.r, keys.rank_pattern).ok_or_else(|| refuse("rank_pattern"))?,
            alpha: ByLayer::new(keys.lora_alpha, keys.alpha_pattern)
                .ok_or_else(|| refuse("alpha_pattern"))?,
            is_stabilised: keys.use_rslora == Some(true),
        })
    }

    /// The rank and the scale of the layer at `path` within its component.
    pub(super) fn of(&self, path: &str) -> (usize, f64) {
        let rank = self.rank.of(path).get();
        (rank, self.alpha.of(path) / if self.is_stabilised { (rank as f64).sqrt() } else { rank as f64 })
    }
}

impl<T: Copy> ByLayer<T> {
    /// None if a pattern is more than a name.
    fn new(usual: T, patterns: Option<BTreeMap<String, T>>) -> Option<Self> {
        let mut exceptions = Vec::new();
        for (pattern, value) in patterns.unwrap_or_default() {
            let name = pattern.replace("\\.", ".").replace("text_model.", "");
            let mut letters = name.trim_start_matches('^').chars();
            if !letters.all(|letter| letter.is_alphanumeric() || "._".contains(letter)) {
                return None;
            }
            exceptions.push((name, value));
        }
        exceptions.sort_by_key(|(name, _)| std::cmp::Reverse(name.len()));
        Some(Self { usual, exceptions })
    }

    /// A pattern is the end of a path, or after `^` all of it. The longest wins.
    fn of(&self, path: &str) -> T {
        let path = format!(".^{}", path.replacen("text_model.", "", 1));
        let fits = |name: &str| path.strip_suffix(name).is_some_and(|rest| rest.ends_with(['.', '^']));
        self.exceptions.iter().find(|(name, _)| fits(name)).map_or(self.usual, |(_, value)| *value)
    }
}

/// The settings for these layers, each with its rank and alpha.
pub(super) fn describe(layers: &[(&str, usize, f64)]) -> Map<String, Value> {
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
    entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}
