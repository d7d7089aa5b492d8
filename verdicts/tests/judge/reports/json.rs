//! The JSON form.

use std::path::Path;

use gradzoo_verdicts::{Report, Status};
use serde_json::{Value, json};

use super::samples::{every_status, saved, with_markup};

fn load(text: &str) -> Result<Report, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), text).unwrap();
    Report::load(file.path()).map_err(|error| error.to_string())
}

/// Asserts that `new` has all that `old` has. It may have more keys.
fn assert_holds(new: &Value, old: &Value) {
    match (new, old) {
        (Value::Object(_), Value::Object(old)) => {
            old.iter().for_each(|(key, old)| assert_holds(&new[key], old))
        }
        (Value::Array(new), Value::Array(old)) => {
            assert_eq!(new.len(), old.len());
            new.iter().zip(old).for_each(|(new, old)| assert_holds(new, old));
        }
        _ => assert_eq!(new, old),
    }
}

#[test]
fn a_saved_report_loads_whole() {
    for report in [every_status().out_of(12), with_markup()] {
        assert_eq!(load(&saved(&report, Report::save)).unwrap(), report);
    }
}

#[test]
fn what_the_loss_reaches_has_stable_keys() {
    let json: Value = serde_json::from_str(&saved(&every_status(), Report::save)).unwrap();
    let params = &json["cells"][1]["params"];
    assert_eq!(params[0]["unseen_rows"], 90);
    assert_eq!(params[1]["dead"], json!([{"axis": 1, "size": 48, "ranges": [[16, 32]]}]));
    assert_eq!(params[3]["terms"], json!(["balance"]));
    let axes =
        json!({"family": "moe", "checkpointing": "ops", "adapters": "off", "ranks": 1, "precision": "f32"});
    assert_eq!(json["cells"][1]["axes"], axes);
    assert_eq!(json["cells"][3]["status"], "inconclusive");
}

#[test]
fn a_released_report_of_schema_1_loads_whole() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/reports/schema-1.json");
    let report = Report::load(&path).unwrap();
    let old: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    assert_holds(&serde_json::to_value(&report).unwrap(), &old);
    assert_eq!(report.status(), Status::Fail);
    assert!(report.cells().iter().all(|cell| cell.axes().unwrap().to_string() == cell.id()));
    assert!(report.coverage().contains("\ngated until step 2: body.weight\n"));
}

#[test]
fn another_schema_is_refused() {
    assert!(load(r#"{"schema": 2, "cells": []}"#).unwrap_err().contains("`schema`: expected 1"));
}
