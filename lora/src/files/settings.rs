//! PEFT's settings, which diffusers keeps in its files' headers too.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use gradzoo_ops::files::{FileError, JsonFile};
use serde::de::DeserializeOwned;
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

impl Settings {
    pub(super) fn parse(json: &JsonFile) -> Result<Self, FileError> {
        json.only("peft_type", &[json!("LORA")])?;
        json.only("bias", &[json!("none")])?;
        if json.get("use_dora", "true or false")? == Some(true) {
            return Err(FileError::value(
                json.path(),
                "use_dora",
                "plain LoRA",
                "DoRA, which is not supported",
            ));
        }
        for key in ["use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out"] {
            json.only(key, &[json!(false)])?;
        }
        for key in ["layer_replication", "alora_invocation_tokens", "arrow_config", "modules_to_save"] {
            json.only(key, &[json!({}), json!([])])?;
        }
        Ok(Self {
            rank: ByLayer::parse(json, ["r", "rank_pattern"], "a positive whole number")?,
            alpha: ByLayer::parse(json, ["lora_alpha", "alpha_pattern"], "a number")?,
            is_stabilised: json.get("use_rslora", "true or false")?.unwrap_or(false),
        })
    }

    /// The rank and the scale of the layer at `path` within its component.
    pub(super) fn of(&self, path: &str) -> (usize, f64) {
        let rank = self.rank.of(path).get();
        (rank, self.alpha.of(path) / if self.is_stabilised { (rank as f64).sqrt() } else { rank as f64 })
    }
}

impl<T: Copy + DeserializeOwned> ByLayer<T> {
    fn parse(json: &JsonFile, [usual, patterns]: [&str; 2], kind: &str) -> Result<Self, FileError> {
        let exceptions: BTreeMap<String, T> =
            json.get(patterns, &format!("{kind} for each name"))?.unwrap_or_default();
        let plain =
            |(pattern, value): (String, T)| (pattern.replace("\\.", ".").replace("text_model.", ""), value);
        let mut exceptions = Vec::from_iter(exceptions.into_iter().map(plain));
        let is_name = |name: &str| {
            name.trim_start_matches('^')
                .chars()
                .all(|letter| letter.is_alphanumeric() || "._".contains(letter))
        };
        if !exceptions.iter().all(|(name, _)| is_name(name)) {
            return Err(json.refuse(patterns, "names of layers, and no other regular expressions"));
        }
        exceptions.sort_by_key(|(name, _)| std::cmp::Reverse(name.len()));
        Ok(Self { usual: json.require(usual, kind)?, exceptions })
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
