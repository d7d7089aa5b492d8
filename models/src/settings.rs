//! Numbers read from a config, within bounds that keep a hostile or mistyped file from exhausting the machine.

use std::path::Path;

use gradzoo_ops::files::{FileError, JsonFile};
use serde_json::Value;

/// The most channels, heads, tokens or positions that a config may ask for.
pub(crate) const MAX_WIDTH: usize = 1 << 18;
/// The most layers that a config may ask for in one place.
pub(crate) const MAX_LAYERS: usize = 48;

/// A whole number from 1 to `max`. Without a `default` the key must be there.
pub(crate) fn count(
    json: &JsonFile,
    key: &str,
    default: Option<usize>,
    max: usize,
) -> Result<usize, FileError> {
    let expected = format!("a whole number from 1 to {max}");
    let value = json.get(key, &expected)?.or(default);
    value.filter(|value| (1..=max).contains(value)).ok_or_else(|| json.refuse(key, expected))
}

/// A [`count`] for each of `levels`, given as one number or as a list.
pub(crate) fn per_level(
    json: &JsonFile,
    key: &str,
    default: Option<usize>,
    max: usize,
    levels: usize,
) -> Result<Vec<usize>, FileError> {
    if !json.keys().get(key).is_some_and(Value::is_array) {
        return Ok(vec![count(json, key, default, max)?; levels]);
    }
    let expected = format!("{levels} whole numbers from 1 to {max}, one for each level");
    let values: Vec<usize> = json.require(key, &expected)?;
    let fits = values.len() == levels && values.iter().all(|value| (1..=max).contains(value));
    if fits { Ok(values) } else { Err(json.refuse(key, expected)) }
}

/// A number above 0 and below 1, such as an epsilon or a beta.
pub(crate) fn fraction(json: &JsonFile, key: &str, default: f64) -> Result<f64, FileError> {
    let expected = "a number above 0 and below 1";
    let value = json.get(key, expected)?.unwrap_or(default);
    if value > 0.0 && value < 1.0 { Ok(value) } else { Err(json.refuse(key, expected)) }
}

pub(crate) fn flag(json: &JsonFile, key: &str) -> Result<bool, FileError> {
    Ok(json.get(key, "true or false")?.unwrap_or(false))
}

/// Builds a preset through the parser that reads files, from `base` with the keys of `changes` replaced.
pub(crate) fn preset<T>(mut base: Value, changes: Value, parse: fn(JsonFile) -> Result<T, FileError>) -> T {
    if let (Value::Object(base), Value::Object(changes)) = (&mut base, changes) {
        base.extend(changes);
    }
    JsonFile::from_value(Path::new("preset"), base).and_then(parse).expect("the presets are valid")
}
