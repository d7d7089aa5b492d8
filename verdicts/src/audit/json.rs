//! An audit as JSON.

use std::path::Path;

use gradzoo_common::files::{FileError, write_atomically};
use serde_json::{Value, json};

use super::amounts;
use super::facts::Adapter;
use super::report::Audit;
use super::state::State;
use crate::names::printable;

/// The version of the JSON form.
const SCHEMA: u32 = 1;

impl Audit {
    /// Writes the JSON form, atomically.
    pub fn save(&self, path: &Path) -> Result<(), FileError> {
        let (findings, others): (Vec<_>, Vec<_>) =
            self.states().into_iter().partition(|own| own.is_failure());
        let json = json!({
            "schema": SCHEMA,
            "status": if self.passed() { "pass" } else { "fail" },
            "findings": Vec::from_iter(findings.into_iter().map(|state| self.entry(state))),
            "others": Vec::from_iter(others.into_iter().map(|state| self.entry(state))),
            "modules": amounts::changes(&self.weights),
            "adapters": Vec::from_iter(self.weights.adapters.iter().map(adapter)),
            "left_out": self.weights.left_out,
            "not_checked": self.not_checked(),
        });
        write_atomically(path, escaped(&format!("{json:#}\n")).as_bytes())
    }

    fn entry(&self, state: State) -> Value {
        let causes = self.causes(state).into_iter().filter(|cause| !cause.meaning.is_empty());
        let causes: Vec<_> =
            causes.map(|cause| json!({"meaning": cause.meaning, "params": cause.names})).collect();
        json!({"kind": state, "params": self.tensors_with(state), "causes": causes})
    }
}

fn adapter(own: &Adapter) -> Value {
    json!({
        "layer": own.layer,
        "method": own.method,
        "rank": own.rank,
        "alpha": own.alpha,
        "norm": own.norm,
        "base_norm": own.base_norm,
    })
}

/// JSON escapes only the control characters of ASCII. The others could steer a terminal too.
fn escaped(json: &str) -> String {
    let mut text = String::new();
    for letter in json.chars() {
        let is_plain =
            matches!(letter, '\n' | ' '..='~') || printable(&letter.to_string()).starts_with(letter);
        if is_plain {
            text.push(letter);
        } else {
            text += &format!("\\u{:04x}", u32::from(letter));
        }
    }
    text
}
