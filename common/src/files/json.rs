//! Config files, read so that an error names the key.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiter::JsonValue;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use serde_path_to_error::Segment;

use super::{FileError, read_text};

/// A JSON object, and the file that it came from.
///
/// It may have what Python writes for numbers that are not finite. Those become the texts `Infinity`, `-Infinity` and `NaN`.
#[derive(Clone, Debug)]
pub struct JsonFile {
    path: PathBuf,
    /// Shared, since a model holds its config and is cloned often.
    keys: Arc<Map<String, Value>>,
    /// For each key that holds an object, the keys of that as the file has them.
    orders: Arc<HashMap<String, Vec<String>>>,
}

impl JsonFile {
    /// Reads an object of at most 16 MiB of [text](read_text).
    pub fn open(path: &Path) -> Result<Self, FileError> {
        Self::open_up_to(path, 16 << 20)
    }

    /// Like [`open`](Self::open), with another limit on the size in bytes.
    pub fn open_up_to(path: &Path, limit: u64) -> Result<Self, FileError> {
        Self::from_text(path, &read_text(path, "JSON", limit)?)
    }

    /// Parses an object. `path` is what errors call it.
    pub fn from_text(path: &Path, text: &str) -> Result<Self, FileError> {
        let parsed = JsonValue::parse(text.as_bytes(), true).map_err(|error| {
            FileError::malformed(
                path,
                "JSON",
                format!("a syntax error: {}", error.description(text.as_bytes())),
            )
        })?;
        let mut orders = HashMap::new();
        if let JsonValue::Object(entries) = &parsed {
            for (key, value) in entries.iter() {
                if let JsonValue::Object(inner) = value {
                    orders.insert(key.to_string(), inner.iter().map(|(key, _)| key.to_string()).collect());
                }
            }
        }
        Ok(Self { orders: Arc::new(orders), ..Self::from_value(path, converted(&parsed))? })
    }

    /// Wraps an object that is already in memory. `path` is what errors call it.
    pub fn from_value(path: &Path, value: Value) -> Result<Self, FileError> {
        match value {
            Value::Object(keys) => {
                Ok(Self { path: path.to_owned(), keys: Arc::new(keys), orders: Arc::default() })
            }
            other => Err(FileError::malformed(path, "a JSON object", excerpt(&other))),
        }
    }

    /// Where the object came from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// All of the object.
    pub fn keys(&self) -> &Map<String, Value> {
        &self.keys
    }

    /// The keys of the object under `key`, in the order of the file. Those of an object from memory are sorted.
    pub fn order_of(&self, key: &str) -> Vec<String> {
        let sorted = || {
            self.keys.get(key).and_then(Value::as_object).into_iter().flat_map(Map::keys).cloned().collect()
        };
        self.orders.get(key).cloned().unwrap_or_else(sorted)
    }

    /// The same with this `value` under `key`.
    pub fn with(&self, key: &str, value: impl Into<Value>) -> Self {
        let mut changed = self.clone();
        Arc::make_mut(&mut changed.keys).insert(key.to_owned(), value.into());
        changed
    }

    /// The same without `key`.
    pub fn without(&self, key: &str) -> Self {
        let mut changed = self.clone();
        Arc::make_mut(&mut changed.keys).remove(key);
        changed
    }

    /// Reads the object into a struct. An error names the key, what its type expects, and the value.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, FileError> {
        serde_path_to_error::deserialize(&*self.keys).map_err(|error| {
            let mut keys = Vec::new();
            for segment in error.path() {
                let Segment::Map { key } = segment else { break };
                keys.push(key.as_str());
            }
            // serde's own messages are the only place that has the missing key, or what was expected.
            let message = error.inner().to_string();
            if let Some(missing) = message.strip_prefix("missing field `") {
                keys.push(missing.trim_end_matches('`'));
                return FileError::value(&self.path, &keys.join("."), "a value", "no such key");
            }
            let expected = message.rsplit_once("expected ").map_or(&*message, |(_, expected)| expected);
            self.refuse_within(&keys, in_words(expected))
        })
    }

    /// The value of `key`, unless it is absent or null. `expected` describes a `T` for the error.
    pub fn get<T: DeserializeOwned>(&self, key: &str, expected: &str) -> Result<Option<T>, FileError> {
        let value = self.keys.get(key).filter(|value| !value.is_null());
        value.map(|value| T::deserialize(value).map_err(|_| self.refuse(key, expected))).transpose()
    }

    /// The value of a key that must be there.
    pub fn require<T: DeserializeOwned>(&self, key: &str, expected: &str) -> Result<T, FileError> {
        self.get(key, expected)?.ok_or_else(|| self.refuse(key, expected))
    }

    /// Refuses any value of `key` other than the `supported` ones. As in Python, null does for false or an empty list.
    pub fn only(&self, key: &str, supported: &[Value]) -> Result<(), FileError> {
        let Some(found) = self.keys.get(key) else { return Ok(()) };
        let is_found = |value: &Value| match (value, found) {
            (Value::Number(value), Value::Number(found)) => value.as_f64() == found.as_f64(),
            (Value::Bool(false), Value::Null) => true,
            (Value::Array(list), Value::Null) => list.is_empty(),
            _ => value == found,
        };
        if supported.iter().any(is_found) {
            return Ok(());
        }
        let names: Vec<_> = supported.iter().map(Value::to_string).collect();
        Err(self.refuse(key, format!("{} (nothing else is supported)", names.join(" or "))))
    }

    /// Refuses each key of the object `fixed` that has [another](Self::only) value here.
    pub fn only_as_in(&self, fixed: &Value) -> Result<(), FileError> {
        for (key, value) in fixed.as_object().into_iter().flatten() {
            self.only(key, std::slice::from_ref(value))?;
        }
        Ok(())
    }

    /// The error for a `key` whose value is not what is `expected`.
    pub fn refuse(&self, key: &str, expected: impl Display) -> FileError {
        self.refuse_within(&[key], expected)
    }

    /// The same for a value in nested objects, to which these `keys` lead.
    pub fn refuse_within(&self, keys: &[&str], expected: impl Display) -> FileError {
        let mut value = keys.first().and_then(|key| self.keys.get(*key));
        for key in keys.iter().skip(1) {
            value = value.and_then(|outer| outer.get(key));
        }
        let found = value.map_or_else(|| "no such key".to_owned(), excerpt);
        FileError::value(&self.path, &keys.join("."), expected, found)
    }
}

/// The parser bounds the depth.
fn converted(value: &JsonValue<'_>) -> Value {
    match value {
        JsonValue::Null => Value::Null,
        JsonValue::Bool(flag) => Value::from(*flag),
        JsonValue::Int(number) => Value::from(*number),
        JsonValue::BigInt(number) => number.to_string().parse().unwrap_or(Value::Null),
        JsonValue::Float(number) if number.is_finite() => Value::from(*number),
        JsonValue::Float(number) => Value::from(number.to_string().replace("inf", "Infinity")),
        JsonValue::Str(text) => Value::from(text.as_ref()),
        JsonValue::Array(items) => items.iter().map(converted).collect(),
        JsonValue::Object(entries) => {
            entries.iter().map(|(key, value)| (key.as_ref(), converted(value))).collect()
        }
    }
}

/// serde calls a number by its Rust type.
fn in_words(expected: &str) -> &str {
    match expected {
        "f32" | "f64" => "a number",
        "u32" | "u64" | "usize" => "a whole number of 0 or more",
        "a nonzero usize" => "a whole number above 0",
        other => other,
    }
}

fn excerpt(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(160) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
