//! The forms of a report.

use std::path::Path;

use gradzoo_conformance::{Report, Status, Verdict};

use crate::toy::{HEAD, Net, Toy};

#[test]
fn the_text_has_failures_first_with_cause_and_fix() {
    let report = Report::new(vec![Toy::default().check(), Toy::computing(Net::features).check()]);
    assert_eq!(report.status(), Status::Fail);
    insta::assert_snapshot!(report);
}

#[test]
fn a_report_in_which_nothing_ran_is_no_pass() {
    assert_eq!(Report::new(Vec::new()).status(), Status::Skipped);
}

#[test]
fn a_saved_report_loads_whole() {
    let (folder, report) =
        (tempfile::TempDir::new().unwrap(), Report::new(vec![Toy::computing(Net::features).check()]));
    let path = folder.path().join("report.json");
    report.save(&path).unwrap();
    assert_eq!(Report::load(&path).unwrap(), report);
    std::fs::write(&path, r#"{"schema": 2, "cells": []}"#).unwrap();
    assert!(Report::load(&path).unwrap_err().to_string().contains("`schema`: expected 1"));
}

#[test]
fn a_report_of_schema_1_opens() {
    let report =
        Report::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/reports/schema-1.json"))
            .unwrap();
    let [failed, skipped] = report.cells() else { panic!("expected two cells") };
    assert_eq!((failed.trainable(), failed.updated(), failed.gated_until("body.weight")), (4, 2, Some(2)));
    assert_eq!(
        (failed.findings()[0].kind(), failed.params_with(Verdict::NoGradient)),
        (Verdict::NoGradient, HEAD.to_vec())
    );
    assert_eq!(skipped.skip_reason(), Some("the model marks no block"));
}
