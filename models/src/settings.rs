//! Numbers read from a config, within bounds that keep a hostile or mistyped file from exhausting the machine.

use std::path::Path;

use gradzoo_ops::files::{FileError, JsonFile};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The most channels, heads, tokens or positions that a config may ask for.
pub(crate) const MAX_WIDTH: usize = 1 << 18;
/// The most layers that a config may ask for in one place.
pub(crate) const MAX_LAYERS: usize = 48;

/// A whole number from 1 to `MAX`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Count<const MAX: usize>(pub(crate) usize);

pub(crate) type Width = Count<MAX_WIDTH>;
pub(crate) type Layers = Count<MAX_LAYERS>;

impl<const MAX: usize> Count<MAX> {
    /// For a key's default.
    pub(crate) fn of<const N: usize>() -> Self {
        Self(N)
    }
}

impl<'de, const MAX: usize> Deserialize<'de> for Count<MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match usize::deserialize(deserializer) {
            Ok(count) if (1..=MAX).contains(&count) => Ok(Self(count)),
            _ => Err(D::Error::custom(format!("expected a whole number from 1 to {MAX}"))),
        }
    }
}

/// The widths of a model's levels, of which there are 1 to `LEVELS`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Vec<Width>")]
pub(crate) struct Widths<const LEVELS: usize>(pub(crate) Vec<usize>);

impl<const LEVELS: usize> TryFrom<Vec<Width>> for Widths<LEVELS> {
    type Error = String;

    fn try_from(widths: Vec<Width>) -> Result<Self, String> {
        if !(1..=LEVELS).contains(&widths.len()) {
            return Err(format!("expected a list of 1 to {LEVELS} widths"));
        }
        Ok(Self(widths.iter().map(|width| width.0).collect()))
    }
}

/// A [`Count`] for each level, given as one number or as a list.
#[derive(Debug)]
pub(crate) enum PerLevel<const MAX: usize> {
    All(Count<MAX>),
    Each(Vec<Count<MAX>>),
}

impl<const MAX: usize> PerLevel<MAX> {
    /// For a key's default.
    pub(crate) fn of<const N: usize>() -> Self {
        Self::All(Count(N))
    }

    /// One number for each of the `levels`. It was read from this `key` of `json`.
    pub(crate) fn spread(&self, levels: usize, json: &JsonFile, key: &str) -> Result<Vec<usize>, FileError> {
        match self {
            Self::All(count) => Ok(vec![count.0; levels]),
            Self::Each(counts) if counts.len() == levels => Ok(counts.iter().map(|count| count.0).collect()),
            Self::Each(_) => {
                Err(json.refuse(key, format!("one number, or one for each of the {levels} levels")))
            }
        }
    }
}

impl<'de, const MAX: usize> Deserialize<'de> for PerLevel<MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Not `untagged`, whose error would not say what a count is.
        let value = Value::deserialize(deserializer)?;
        let counts = if value.is_array() {
            Vec::deserialize(value).map(Self::Each)
        } else {
            Count::deserialize(value).map(Self::All)
        };
        counts.map_err(D::Error::custom)
    }
}

/// A number above 0 and below 1, such as an epsilon or a beta.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fraction(pub(crate) f64);

impl Fraction {
    /// The default of every norm's epsilon.
    pub(crate) fn epsilon() -> Self {
        Self(1e-5)
    }
}

impl<'de> Deserialize<'de> for Fraction {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match f64::deserialize(deserializer) {
            Ok(value) if value > 0.0 && value < 1.0 => Ok(Self(value)),
            _ => Err(D::Error::custom("expected a number above 0 and below 1")),
        }
    }
}

/// True or false. As in Python, null is false.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(from = "Option<bool>")]
pub(crate) struct Flag(pub(crate) bool);

impl From<Option<bool>> for Flag {
    fn from(value: Option<bool>) -> Self {
        Self(value == Some(true))
    }
}

/// Builds a preset through the parser that reads files, from `base` with the keys of `changes` replaced.
pub(crate) fn preset<T>(mut base: Value, changes: Value, parse: fn(JsonFile) -> Result<T, FileError>) -> T {
    if let (Value::Object(base), Value::Object(changes)) = (&mut base, changes) {
        base.extend(changes);
    }
    JsonFile::from_value(Path::new("preset"), base).and_then(parse).expect("the presets are valid")
}
