//! Config files, read key by key so that an error can name the key.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{FileError, read_text};

/// A JSON object, and the file that it came from.
#[derive(Clone, Debug)]
pub struct JsonFile {
    path: PathBuf,
    /// Shared, since a model holds its config and is cloned often.
    keys: Arc<Map<String, Value>>,
}

impl JsonFile {
    /// Reads an object of at most 16 MiB of [text](read_text).
    pub fn open(path: &Path) -> Result<Self, FileError> {
        Self::open_up_to(path, 16 << 20)
    }

    /// Like [`open`](Self::open), with another limit on the size in bytes.
    pub fn open_up_to(path: &Path, limit: u64) -> Result<Self, FileError> {
        let value = serde_json::from_str(&read_text(path, "JSON", limit)?)
            .map_err(|error| FileError::malformed(path, "JSON", format!("a syntax error: {error}")))?;
        Self::from_value(path, value)
    }

    /// Wraps an object that is already in memory. `path` is what errors call it.
    pub fn from_value(path: &Path, value: Value) -> Result<Self, FileError> {
        match value {
            Value::Object(keys) => Ok(Self { path: path.to_owned(), keys: Arc::new(keys) }),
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

    /// The value of `key`, unless it is absent or null. `expected` describes a `T` for the error.
    pub fn get<T: DeserializeOwned>(&self, key: &str, expected: &str) -> Result<Option<T>, FileError> {
        let value = self.keys.get(key).filter(|value| !value.is_null());
        value.map(|value| T::deserialize(value).map_err(|_| self.refuse(key, expected))).transpose()
    }

    /// The value of a key that must be there.
    pub fn require<T: DeserializeOwned>(&self, key: &str, expected: &str) -> Result<T, FileError> {
        self.get(key, expected)?.ok_or_else(|| self.refuse(key, expected))
    }

    /// Refuses any value of `key` other than null and the `supported` ones.
    pub fn only(&self, key: &str, supported: &[Value]) -> Result<(), FileError> {
        let same = |a: &Value, b: &Value| a == b || (a.is_number() && a.as_f64() == b.as_f64());
        match self.keys.get(key) {
            Some(found) if !found.is_null() && !supported.iter().any(|value| same(value, found)) => {
                let names: Vec<_> = supported.iter().map(Value::to_string).collect();
                let names = if names.is_empty() { "null".to_owned() } else { names.join(" or ") };
                Err(self.refuse(key, format!("{names} (nothing else is supported)")))
            }
            _ => Ok(()),
        }
    }

    /// The error for a `key` whose value is not what is `expected`.
    pub fn refuse(&self, key: &str, expected: impl Display) -> FileError {
        let found = self.keys.get(key).map_or_else(|| "no such key".to_owned(), excerpt);
        FileError::value(&self.path, key, expected, found)
    }
}

fn excerpt(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(160) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
